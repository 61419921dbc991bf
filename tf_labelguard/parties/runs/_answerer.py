"""The active party's rules: each step is answered once, and the answer is on disk before it leaves."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tf_labelguard.parties.matching._seats import Seat
from tf_labelguard.parties.rows._schedule import Batch, Batches, Use
from tf_labelguard.parties.runs._learner import Learner
from tf_labelguard.parties.runs._record import Answered, Record
from tf_labelguard.parties.wire import _protocol
from tf_labelguard.parties.wire._cut import CutSpec, pack_rows
from tf_labelguard.parties.wire._protocol import Message, Refusal

_LOSSES, _LOGITS = "held_out/losses", "held_out/logits"


def party_state(checkpoint: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """What `ActiveParty.restore` takes of a checkpoint."""
    return {name: values for name, values in checkpoint.items() if name not in (_LOSSES, _LOGITS)}


class _Arrival(NamedTuple):
    message: bytes
    tensors: list[np.ndarray]


class Answerer:
    """Answers a step once every partner has sent its part. It begins by repeating the record's steps.

    Args:
        checkpoint: The record's. `learner` must be restored from it.
        after_step: Called before a step is recorded. It gets the validation loss of each epoch that is over,
            and may lower the schedule's epochs.
    """

    def __init__(
        self,
        learner: Learner,
        cut: CutSpec,
        seats: Mapping[str, Seat],
        batches: Batches,
        record: Record,
        checkpoint: Mapping[str, np.ndarray],
        *,
        checkpoint_every: int,
        after_step: Callable[[Sequence[float]], None],
    ) -> None:
        self._learner, self._cut, self._seats, self._record = learner, cut, seats, record
        self._schedule, self._batch = batches.schedule, functools.lru_cache(1)(batches.__getitem__)
        self._checkpoint_every, self._after_step = checkpoint_every, after_step
        self._arrived: dict[str, _Arrival] = {}
        self._losses: list[float] = checkpoint[_LOSSES].tolist() if _LOSSES in checkpoint else []
        self._logits = [checkpoint[_LOGITS]] if _LOGITS in checkpoint else []
        for step in range(record.first, record.next_step):  # The new replies are dropped.
            embeddings = map(_protocol.Embedding.FromString, record.get(step).embeddings)
            self._arrived = {
                partner: self._unpack(partner, step, each)
                for partner, each in zip(seats, embeddings, strict=True)
            }
            self._take_step(step)
        self._arrived = {}

    @property
    def absent(self) -> list[str]:
        """The partners whose part of the next step has not arrived."""
        return [partner for partner in self._seats if partner not in self._arrived]

    def forget(self, partner: str) -> None:
        """A partner that starts anew sends its part again."""
        self._arrived.pop(partner, None)

    def step(self, partner: str, request: Message) -> bytes | None:
        step, steps = self._record.next_step, self._schedule.steps
        if request.step < step:
            return self._repeat(partner, request)
        if request.step > step or step == steps:
            raise Refusal(f"Step {request.step} is out of turn: {step} of {steps} are done.")
        self._arrived[partner] = self._unpack(partner, step, request.embedding)
        if self.absent:
            return None
        if step % self._checkpoint_every == 0 and step > self._record.first:
            self.save_checkpoint()
        gradients = self._take_step(step)
        self._after_step(self._losses[: (step + 1) // self._schedule.steps_per_epoch])
        ends_training = step + 1 == self._schedule.epochs * self._schedule.steps_per_epoch
        replies = [self._reply(seat, gradients, ends_training) for seat in self._seats.values()]
        self._record.add(Answered([self._arrived.pop(each).message for each in self._seats], replies))
        return replies[list(self._seats).index(partner)]

    def get_ready(self) -> None:
        """Does what it can of the next step while the partners work."""
        self._learner.watch()
        if self._record.next_step < self._schedule.steps:
            self._batch(self._record.next_step)

    def save_checkpoint(self) -> None:
        held_out = {_LOSSES: np.array(self._losses)}
        if self._logits:
            held_out[_LOGITS] = np.concatenate(self._logits)
        self._record.save_checkpoint({**self._learner.party.state(), **held_out})

    def tested(self) -> tuple[np.ndarray, np.ndarray]:
        """The test rows' logits and labels, once every step is answered."""
        steps = range(self._schedule.epochs * self._schedule.steps_per_epoch, self._schedule.steps)
        return np.concatenate(self._logits), np.concatenate([self._batch(step).labels for step in steps])

    def _unpack(self, partner: str, step: int, embedding: Message) -> _Arrival:
        part, rows = self._cut.part(self._seats[partner].tensors), len(self._batch(step).numbers)
        return _Arrival(embedding.SerializeToString(), part.unpack(embedding, rows))

    def _take_step(self, step: int) -> list[np.ndarray | None]:
        """The gradient of each tensor of the whole cut. Held-out rows have none."""
        by_place = {
            place: tensor
            for partner, seat in self._seats.items()
            for place, tensor in zip(seat.tensors, self._arrived[partner].tensors, strict=True)
        }
        cut, batch = [by_place[place] for place in sorted(by_place)], self._batch(step)
        if batch.use is Use.TRAINING:
            return self._learner.learn(cut, batch)
        if batch.use is Use.VALIDATION:
            self._add_loss(step // self._schedule.steps_per_epoch, cut, batch)
        else:
            self._logits.append(self._learner.logits(cut, batch))
        return []

    def _add_loss(self, epoch: int, cut: list[np.ndarray], batch: Batch) -> None:
        if epoch == len(self._losses):
            self._losses.append(0.0)
        self._losses[epoch] += self._learner.validation_loss(cut, batch) * len(batch.numbers)

    def _reply(self, seat: Seat, gradients: Sequence[np.ndarray | None], ends_training: bool) -> bytes:
        reply = _protocol.Gradient(epochs=self._schedule.epochs if ends_training else 0)
        if own := [gradients[place] for place in seat.tensors if gradients and gradients[place] is not None]:
            pack_rows(own, reply)
        return bytes(reply.SerializeToString())

    def _repeat(self, partner: str, request: Message) -> bytes:
        if request.step < self._record.first:
            raise Refusal(
                f"Step {request.step} was answered before the latest common checkpoint, and is not answered "
                "twice. Restore the passive party's state, or give the active party a new `run_name`."
            )
        answered, place = self._record.get(request.step), list(self._seats).index(partner)
        if (
            request.HasField("embedding")
            and request.embedding.SerializeToString() != answered.embeddings[place]
        ):
            raise Refusal(f"Step {request.step} was answered for another embedding. Send the same one.")
        return answered.gradients[place]
