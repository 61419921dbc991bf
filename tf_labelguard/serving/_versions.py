"""A folder of numbered versions, as TF Serving polls it."""

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from tf_labelguard._base._files import sync_folder

_DRAFT = ".draft-"


def version_paths(folder: Path) -> dict[int, Path]:
    """A version's name may have leading zeros."""
    children = (child for child in folder.iterdir() if child.name.isascii() and child.name.isdigit())
    return {int(child.name): child for child in children if child.is_dir()}


def versions(folder: Path) -> list[int]:
    return sorted(version_paths(folder))


@contextlib.contextmanager
def draft(folder: Path) -> Iterator[Path]:
    """A place beside the versions that no server loads. A lone exporter also clears what killed ones left."""
    folder.mkdir(parents=True, exist_ok=True)
    lock, path = os.open(folder, os.O_RDONLY), folder / f"{_DRAFT}{secrets.token_hex(8)}"
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for stale in folder.glob(f"{_DRAFT}*"):
                shutil.rmtree(stale)
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_SH)
        path.mkdir()
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
        os.close(lock)


def publish(path: Path) -> Path:
    """Renames a draft to the next free number. A rename never replaces a folder that holds anything."""
    for part in (*path.rglob("*"), path):
        sync_folder(part)
    while True:
        target = path.with_name(str(max(versions(path.parent), default=0) + 1))
        try:
            path.rename(target)
        except OSError:
            if not target.is_dir():
                raise
        else:
            sync_folder(path.parent)
            return target
