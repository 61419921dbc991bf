"""Folders that appear whole or not at all: a party's runs, and the versions that TF Serving polls."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from tf_labelguard._base._files import locked, sync_folder, writing

_DRAFT = ".draft"


@contextlib.contextmanager
def draft(folder: Path) -> Iterator[Path]:
    """An empty folder in `folder` that no reader takes for its own. It is removed unless it is published.

    Writers take turns, so each can clear what a killed one left.
    """
    path = folder / _DRAFT
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, wait=True):
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir()
            try:
                yield path
            finally:
                shutil.rmtree(path, ignore_errors=True)


def publish(path: Path, name: str | None = None) -> Path:
    """Gives a draft its lasting name, inside the `draft` block. By default that is the next version."""
    for part in (*path.rglob("*"), path):
        sync_folder(part)
    target = path.rename(path.with_name(name or str(max(versions(path.parent), default=0) + 1)))
    sync_folder(path.parent)
    return target


def discard(path: Path) -> None:
    """Removes a folder in one step, so that a kill leaves no part of it under its name."""
    with draft(path.parent) as bin_:
        path.rename(bin_ / path.name)


def versions(folder: Path) -> dict[int, Path]:
    """The numbered folders in `folder`, oldest first. A name may have leading zeros."""
    children = (child for child in folder.iterdir() if child.name.isascii() and child.name.isdigit())
    return dict(sorted((int(child.name), child) for child in children if child.is_dir()))
