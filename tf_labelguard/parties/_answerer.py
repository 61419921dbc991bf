"""The active party's rules: each step is answered once, and the answer is on disk before it leaves."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tf_labelguard.parties import _protocol
from tf_labelguard.parties._batches import Batches
from tf_labelguard.parties._cut import CutSpec, pack_rows
from tf_labelguard.parties._learner import HeldOutLogits, Learner
from tf_labelguard.parties._protocol import Refusal
from tf_labelguard.parties._record import Answered, Record


class Answerer:
    """`learner` must be at the record's checkpoint. `on_tested` must store the result before it returns."""

    def __init__(
        self,
        learner: Learner,
        cut: CutSpec,
        batches: Batches,
        record: Record,
        checkpoint_every: int,
        on_tested: Callable[[HeldOutLogits], None],
    ) -> None:
        self._learner, self._cut, self._batches, self._record = learner, cut, batches, record
        self._checkpoint_every, self._on_tested = checkpoint_every, on_tested
        self._train_batch = functools.lru_cache(1)(batches.train)
        self._scores: dict[int, HeldOutLogits] = {}
        for step in range(
            record.first, record.next_step
        ):  # The new replies are dropped; the head needs this.
            batch, embedding = batches.train(step), _protocol.Matrix.FromString(record.get(step).embedding)
            learner.learn(cut.unpack(embedding, len(batch.labels)), batch)

    @property
    def progress(self) -> tuple[int, int]:
        return self._record.next_step, self._batches.schedule.steps

    def train(self, request: Any) -> bytes:
        step, steps = self.progress
        if request.step < step:
            return self._repeat(request)
        if request.step > step or step == steps:
            raise Refusal(f"Step {request.step} is out of turn: {step} of {steps} are done.")
        batch = self._train_batch(step)
        cut = self._cut.unpack(request.embedding, len(batch.labels))
        if step % self._checkpoint_every == 0 and step > self._record.first:
            self._record.save_checkpoint(self._learner.state())
        pack_rows(self._learner.learn(cut, batch), reply := _protocol.Matrix())
        gradient: bytes = reply.SerializeToString()
        self._record.add(Answered(request.embedding.SerializeToString(), gradient))
        return gradient

    def get_ready(self) -> None:
        """Does what it can of the next step while the partner works."""
        self._learner.watch()
        step, steps = self.progress
        if step < steps:
            self._train_batch(step)

    def evaluate(self, request: Any) -> None:
        (step, steps), count = self.progress, self._batches.schedule.test_batches
        if step < steps or request.step >= count:
            raise Refusal(f"Send the {count} test batches once training is over.")
        batch = self._batches.test(request.step)
        cut = self._cut.unpack(request.embedding, len(batch.labels))
        self._scores[request.step] = self._learner.score(cut, batch)
        if len(self._scores) == count:
            self._record.save_checkpoint(self._learner.state())
            columns = zip(*(self._scores.pop(index) for index in range(count)), strict=True)
            self._on_tested(HeldOutLogits(*map(np.concatenate, columns)))

    def _repeat(self, request: Any) -> bytes:
        if request.step < self._record.first:
            raise Refusal(
                f"Step {request.step} was answered before the latest common checkpoint, and is not answered "
                "twice. Restore the passive party's state, or give the active party a new `run_name`."
            )
        answered = self._record.get(request.step)
        recorded = _protocol.Matrix.FromString(answered.embedding)
        if request.HasField("embedding") and request.embedding != recorded:
            raise Refusal(f"Step {request.step} was answered for another embedding. Send the same one.")
        return answered.gradient
