"""The active party's rules: each step is answered once, and the answer is on disk before it leaves."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tf_labelguard._errors import InputError
from tf_labelguard.parties import _protocol
from tf_labelguard.parties._active import ActiveParty
from tf_labelguard.parties._protocol import Refusal
from tf_labelguard.parties._rows import Rows
from tf_labelguard.parties._schedule import Schedule
from tf_labelguard.parties._store import Answered, Store


class Answerer:
    """`on_tested` gets the test rows' logits, once. It must store the result before it returns."""

    def __init__(
        self,
        party: ActiveParty,
        plan: Any,
        rows: Rows,
        labels: np.ndarray,
        store: Store,
        on_tested: Callable[[np.ndarray], None],
    ) -> None:
        self._party, self._plan, self._rows, self._labels = party, plan, rows, labels
        self._store, self._on_tested = store, on_tested
        self.schedule = Schedule(plan, len(labels))
        self.finished = store.document("result.json") is not None
        self.mismatch: str | None = None
        self._logits: dict[int, np.ndarray] = {}
        self.step, state = store.checkpoint()
        if state is None:  # Without a seed, a restart could not make these weights again.
            store.save_checkpoint(0, party.state())
        else:
            party.restore(state)
        while answered := store.recorded(self.step):  # The new replies are dropped; only the head needs this.
            if hashlib.sha256(answered.embedding).digest() != answered.digest:
                raise InputError(f"Step {self.step} in {store.folder} is damaged. Start with another --out.")
            self._learn(np.frombuffer(answered.embedding, "<f4").reshape(-1, plan.width))

    def hello(self, request: Any) -> Any:
        _check_protocol(request)
        if request.ids_digest != self._rows.digest:
            self.mismatch = (
                f"The parties' IDs differ: {len(self._labels):,} rows at the active party, and "
                f"{request.rows:,} at the passive one. Nothing was trained. Give both files the same IDs."
            )
            raise Refusal(self.mismatch)
        self._plan.next_step = self.step
        return self._plan

    def train(self, request: Any) -> Any:
        self._check_run(request)
        if request.step < self.step:
            return self._repeat(request)
        if request.step > self.step or self.step == self.schedule.steps:
            raise Refusal(
                f"Step {request.step} is out of turn: {self.step} of {self.schedule.steps} are done."
            )
        shape = len(self.schedule.rows(self.step)), self._plan.width
        embedding = _protocol.unpack("embedding", request.embedding, shape)
        if self.step and self.step % self._plan.checkpoint_every == 0:
            self._store.save_checkpoint(self.step, self._party.state())
        values, gradient = embedding.tobytes(), self._learn(embedding).astype("<f4", copy=False).tobytes()
        self._store.record(request.step, Answered(hashlib.sha256(values).digest(), values, gradient))
        return self._reply(gradient)

    def evaluate(self, request: Any) -> Any:
        self._check_run(request)
        batches = self.schedule.test_batches
        if self.step < self.schedule.steps or request.step >= len(batches):
            raise Refusal(f"Send the {len(batches)} test batches once training is over.")
        rows = batches[request.step]
        embedding = _protocol.unpack("embedding", request.embedding, (len(rows), self._plan.width))
        if not self.finished:
            self._logits[request.step] = self._party.predict(embedding, features=self._rows.used(rows))
            if len(self._logits) == len(batches):
                self._on_tested(np.concatenate([self._logits[index] for index in range(len(batches))]))
                self.finished = True
        return _protocol.Receipt(finished=self.finished)

    def _learn(self, embedding: np.ndarray) -> np.ndarray:
        rows = self.schedule.rows(self.step)
        own = {"features": self._rows.used(rows), "ids": self._rows.id_numbers[rows]}
        gradient = self._party.train_step(embedding, self._labels[rows, None], **own)
        self.step += 1
        return gradient

    def _repeat(self, request: Any) -> Any:
        if (answered := self._store.recorded(request.step)) is None:
            raise Refusal(
                f"Step {request.step} was answered before the latest common checkpoint, and is not answered "
                "twice. Restore the passive party's state, or give the active party another --out."
            )
        digest = hashlib.sha256(request.embedding.values).digest()
        if request.HasField("embedding") and digest != answered.digest:
            raise Refusal(f"Step {request.step} was answered for another embedding. Send the same one.")
        return self._reply(answered.gradient)

    def _reply(self, gradient: bytes) -> Any:
        width = self._plan.width
        return _protocol.Matrix(rows=len(gradient) // 4 // width, width=width, values=gradient)

    def _check_run(self, request: Any) -> None:
        _check_protocol(request)
        if request.run != self._plan.run:
            raise Refusal("The active party is in another run. Start the passive party again.")


def _check_protocol(request: Any) -> None:
    if request.protocol != _protocol.VERSION:
        raise Refusal(
            f"This party speaks protocol {_protocol.VERSION}, not {request.protocol}. Use one release."
        )
