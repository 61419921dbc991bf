"""The active party's record of the steps since its checkpoint.

A separate file counts the answered steps. Without it, a record that lost its last step would look whole.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tf_labelguard._base._files import sync_folder
from tf_labelguard.parties._store import CHECKPOINT, Store

_COUNT = "answered"


class Answered(NamedTuple):
    """Two serialised `Matrix` messages."""

    embedding: bytes
    gradient: bytes


class Record:
    """Checks every file as it opens, so that no answered step can pass for a new one.

    Attributes:
        first: The step of the checkpoint. Earlier replies are gone.
        next_step: The first step that has no answer.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._spares = store, list[Path]()
        self.first = store.checkpoint()[0]
        counted = int.from_bytes(store.read(_COUNT), "little")
        self.next_step = max(self.first, counted, *(step + 1 for step in self._files()))
        for step in range(self.first, self.next_step):
            self.get(step)

    @classmethod
    def create(cls, store: Store, step: int, state: Mapping[str, Any]) -> "Record":
        store.save_checkpoint(step, state)
        store.write(_COUNT, [step.to_bytes(8, "little")])
        return cls(store)

    def get(self, step: int) -> Answered:
        data = self._store.read(f"{step}.step")
        end = 8 + int.from_bytes(data[:8], "little")
        return Answered(data[8:end], data[end:])

    def add(self, answered: Answered) -> None:
        spare = self._spares.pop() if self._spares else None
        parts = [len(answered.embedding).to_bytes(8, "little"), *answered]
        self._store.write(f"{self.next_step}.step", parts, spare=spare)
        self.next_step += 1
        self._store.overwrite(_COUNT, self.next_step.to_bytes(8, "little"))

    def save_checkpoint(self, state: Mapping[str, Any]) -> None:
        """The files of earlier steps are kept as drafts for later ones, which saves allocating blocks."""
        self._store.save_checkpoint(self.next_step, state)
        self.first = self.next_step
        self._spares += [path.rename(path.with_name(f".{path.name}.tmp")) for path in self._files().values()]
        sync_folder(
            self._store.folder
        )  # So that a power cut cannot bring back an old name with new contents.

    def _files(self) -> dict[int, Path]:
        return {int(path.stem): path for path in self._store.folder.glob("*.step") if path.stem.isdecimal()}


def has_answers(store: Store) -> bool:
    """Whether a gradient of this run may have left. If the files cannot tell, it may."""
    try:
        counted = any(store.read(_COUNT))
    except ValueError:
        return True
    return counted or any(store.folder.glob("*.step")) or not store.has(CHECKPOINT)
