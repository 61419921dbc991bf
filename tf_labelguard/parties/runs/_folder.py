"""The `state` folder under `out`: one folder for each run, in use by one process at a time."""

import contextlib
import io
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tf_labelguard._base import _publish
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import locked, writing
from tf_labelguard._base._ids import ID_NUMBER
from tf_labelguard._base._store import Store
from tf_labelguard.parties.rows._ids import IdSet

FORMAT = 2
RUN, RESULT, ENCODER, CHECKPOINT = "run.json", "result.json", "encoder.json", "checkpoint.npz"
EXAMPLES, DROPPED, ANSWERED, SENT = "examples", "dropped", "answered", "sent"
_KEPT_FOR_GOOD = (RUN, RESULT, ANSWERED, SENT)
_RUN_FOLDER = re.compile(r"[0-9]{6,}-[0-9a-f]{16}")
_NEW_RUN_CURE = (
    "Restore it from a backup, or begin a new run by giving the active party a new `run_name`. Keep `out` "
    "as it is: it holds the key, so under a guard with a proof the new run spends no more epsilon."
)
_COLD_START_CURE = (
    "Restore it from a backup, or leave out `warm_start` on all sides, which spends no epsilon."
)


class RunStore(Store):
    """One run's files. `name` is the folder's lasting name, which a draft does not have yet."""

    def __init__(self, folder: Path, name: str | None = None, cure: str = _NEW_RUN_CURE) -> None:
        super().__init__(folder, name or folder.name, version=FORMAT, cure=cure)

    @property
    def sequence(self) -> int:
        return int(self.name.partition("-")[0])

    def as_parent(self) -> "RunStore":
        return RunStore(self.folder, cure=_COLD_START_CURE)

    def readable(self, name: str) -> dict[str, Any]:
        """A document, or nothing if it is damaged: an earlier run must not stand in the way of a new one."""
        try:
            return self.document(name)
        except InputError:
            return {}

    def has_answers(self) -> bool:
        """Whether a gradient of this run may have left. If the files cannot tell, it may."""
        try:
            return any(self.read(ANSWERED)) or any(self.folder.glob("*.step"))
        except InputError:
            return True

    def checkpoint(self) -> tuple[int, dict[str, np.ndarray]]:
        """The step that comes next, and the party's state before it."""
        with np.load(io.BytesIO(self.read(CHECKPOINT))) as arrays:
            state = dict(arrays)
        return int(state.pop("step")), state

    def save_checkpoint(self, step: int, state: Mapping[str, Any]) -> None:
        np.savez(buffer := io.BytesIO(), **state, step=step)
        self.write(CHECKPOINT, [buffer.getvalue()])

    def ids(self, name: str) -> IdSet:
        whole_numbers = (np.frombuffer(part, ID_NUMBER, len(part) // 8) for part in self.stream(name))
        return IdSet(self.folder, whole_numbers)

    def save_ids(self, name: str, ids: IdSet) -> None:
        self.write(name, (numbers.tobytes() for numbers in ids.chunks()))


class Runs:
    """A run's folder is named by its sequence number and a tag of 16 hex digits. Errors show these names."""

    def __init__(self, out: Path) -> None:
        self.out, self.folder = out, out / "state"

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps other processes out."""
        with writing(self.folder):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with locked(self.out, wait=False):
            self._drop_unfinished_files()
            try:
                yield
            finally:
                self._drop_unfinished_files()

    def shared_store(self, cure: str) -> Store:
        """For the files that belong to no one run."""
        return Store(self.folder, "", version=FORMAT, cure=cure)

    def all(self) -> list[RunStore]:
        """Oldest first."""
        found = [RunStore(path) for path in self.folder.iterdir() if _RUN_FOLDER.fullmatch(path.name)]
        return sorted(found, key=lambda run: run.sequence)

    def latest(self, tag: str) -> RunStore | None:
        return next((run for run in reversed(self.all()) if run.name.endswith(f"-{tag}")), None)

    def last_published(self) -> RunStore | None:
        """Where a warm start begins. A run that failed, or that some side did not publish, is passed over."""
        finished = (run.as_parent() for run in reversed(self.all()) if run.has(RESULT))
        return next((run for run in finished if "export" in run.document(RESULT)), None)

    def next_sequence(self) -> int:
        return max((run.sequence for run in self.all()), default=0) + 1

    @contextlib.contextmanager
    def new_run(self, sequence: int, tag: str) -> Iterator[RunStore]:
        """A run's folder appears with all its files, or not at all."""
        with _publish.draft(self.folder) as path:
            yield (draft := RunStore(path, f"{sequence:06d}-{tag}"))
            _publish.publish(path, draft.name)

    def prune_before(self, published: RunStore) -> None:
        """Earlier runs can no longer be resumed, and only the account of what they did stays."""
        for run in self.all():
            if run.sequence >= published.sequence:
                continue
            if run.has(ANSWERED) and not run.has(RESULT):
                run.save_document(RESULT, {"failed": "A later run was published first."})
            for path in run.folder.iterdir():
                if path.name not in _KEPT_FOR_GOOD:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _drop_unfinished_files(self) -> None:
        for path in self.folder.glob("*-*/.*.tmp"):
            path.unlink()
