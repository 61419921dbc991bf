"""The `state` folder under `out`: one folder for each run, in use by one process at a time."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import sync_folder, write_error
from tf_labelguard.parties._store import CHECKPOINT, Store

RUN, RESULT, EXAMPLES, ENCODER = "run.json", "result.json", "examples", "encoder.json"
KEY, GROUPS = "labels.key", "groups"
_RUN_FOLDER = re.compile(r"[0-9]{6,}-[0-9a-f]{16}")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another process is running from {folder}. Stop it first.") from None
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def open_runs(out: Path) -> Iterator["Runs"]:
    folder = out / "state"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(folder, error) from None
    with locked(folder):
        _drop_drafts(folder)
        try:
            yield Runs(folder)
        finally:
            _drop_drafts(folder)


def _drop_drafts(folder: Path) -> None:
    for draft in folder.glob(".*.draft"):
        shutil.rmtree(draft)
    for draft in folder.glob("*-*/.*.tmp"):
        draft.unlink()


def discard(folder: Path) -> None:
    """The folder goes in one step, so that no part of it can be taken for a run to resume."""
    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.draft")))


def sequence_of(run: Store) -> int:
    return int(run.name.partition("-")[0])


class Runs:
    """A run's folder is named by its sequence number and a tag of 16 hex digits. Errors show these names."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def all(self) -> list[Store]:
        """Oldest first."""
        found = [Store(path) for path in self.folder.iterdir() if _RUN_FOLDER.fullmatch(path.name)]
        return sorted(found, key=sequence_of)

    def latest(self, tag: str) -> Store | None:
        return next((run for run in reversed(self.all()) if run.name.endswith(f"-{tag}")), None)

    def next_sequence(self) -> int:
        return max(map(sequence_of, self.all()), default=0) + 1

    @contextlib.contextmanager
    def draft(self, sequence: int, tag: str) -> Iterator[Store]:
        """A new run's folder, which appears with all its files or not at all."""
        name = f"{sequence:06d}-{tag}"
        draft = self.folder / f".{name}.draft"
        try:
            draft.mkdir(0o700)
            yield Store(draft, name)
            draft.rename(self.folder / name)
            sync_folder(self.folder)
        except OSError as error:
            raise write_error(self.folder / name, error) from error

    def prune_before(self, latest: Store) -> None:
        """Of earlier finished runs only the settings and results stay."""
        for run in self.all():
            if sequence_of(run) < sequence_of(latest) and run.has(RESULT):
                for name in (CHECKPOINT, EXAMPLES, ENCODER, GROUPS):
                    (run.folder / name).unlink(missing_ok=True)
