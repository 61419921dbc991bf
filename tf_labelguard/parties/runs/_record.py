"""The active party's record of the steps since its checkpoint.

A separate file counts the answered steps. Without it, a record that lost its last step would look whole.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tf_labelguard._base._files import sync_folder
from tf_labelguard.parties.runs._folder import ANSWERED, RunStore
from tf_labelguard.parties.wire._protocol import Message, Refusal


class Answered(NamedTuple):
    """Each partner's `Embedding` and `Gradient`, serialised, in the order of their seats."""

    embeddings: list[bytes]
    gradients: list[bytes]


class Record:
    """Checks every file as it opens, so that no answered step can pass for a new one.

    Attributes:
        first: The step of the checkpoint. Earlier replies are gone.
        next_step: The first step that has no answer.
    """

    def __init__(self, store: RunStore, partners: int) -> None:
        self._store, self._partners, self._spares = store, partners, list[Path]()
        self._latest: dict[int, Answered] = {}  # Every partner but one asks for this again.
        self.first = store.checkpoint()[0]
        counted = int.from_bytes(store.read(ANSWERED), "little")
        self.next_step = max(self.first, counted, *(step + 1 for step in self._files()))
        for step in range(self.first, self.next_step):
            self.get(step)

    @staticmethod
    def create(store: RunStore, state: Mapping[str, np.ndarray]) -> None:
        store.save_checkpoint(0, state)
        store.write(ANSWERED, [bytes(8)])

    def get(self, step: int) -> Answered:
        if step in self._latest:
            return self._latest[step]
        data, start, parts = self._store.read(f"{step}.step"), 0, []
        for _ in range(2 * self._partners - 1):
            end = start + 8 + int.from_bytes(data[start : start + 8], "little")
            parts.append(data[start + 8 : end])
            start = end
        return Answered(parts[: self._partners], [*parts[self._partners :], data[start:]])

    def repeat(self, request: Message, seat: int) -> bytes:
        """The reply to a step that was answered. `seat` counts the partners before the one who asks."""
        if request.step < self.first:
            raise Refusal(
                f"Step {request.step} was answered before the latest common checkpoint, and is not answered "
                "twice. Restore the passive party's state, or give the active party a new `run_name`."
            )
        embeddings, gradients = self.get(request.step)
        if request.HasField("embedding") and request.embedding.SerializeToString() != embeddings[seat]:
            raise Refusal(f"Step {request.step} was answered for another embedding. Send the same one.")
        return gradients[seat]

    def add(self, answered: Answered) -> None:
        """A step's file holds its messages in turn, and each but the last follows its length."""
        *others, last = *answered.embeddings, *answered.gradients
        parts = [part for message in others for part in (len(message).to_bytes(8, "little"), message)]
        spare = self._spares.pop() if self._spares else None
        self._store.write(f"{self.next_step}.step", [*parts, last], spare=spare)
        self._latest = {self.next_step: answered}
        self.next_step += 1
        self._store.overwrite(ANSWERED, self.next_step.to_bytes(8, "little"))

    def save_checkpoint(self, state: Mapping[str, np.ndarray]) -> None:
        """The files of earlier steps are kept as drafts for later ones, which saves allocating blocks."""
        self._store.save_checkpoint(self.next_step, state)
        self.first = self.next_step
        self._spares += [path.rename(path.with_name(f".{path.name}.tmp")) for path in self._files().values()]
        sync_folder(self._store.folder)  # Or a power cut could bring back an old name with new contents.

    def _files(self) -> dict[int, Path]:
        return {int(path.stem): path for path in self._store.folder.glob("*.step") if path.stem.isdecimal()}
