"""Atomic file writing, and the lock on a folder."""

import contextlib
import errno
import fcntl
import glob
import json
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tf_labelguard._base._errors import InputError


def check_writable(path: str | os.PathLike[str], *, source: str | None = None) -> None:
    """Refuses an output path before the work that it would hold is done."""
    target = Path(path)
    if source is not None and target.exists() and _is_part_of(target, source):
        raise InputError(f"{target} is the input file, and would be overwritten. Choose another path.")
    if target.is_dir():
        raise InputError(f"Cannot write {target}: it is a folder. Name a file.")
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {target}: the folder {target.parent} does not exist. Create it.")
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"Cannot write {target}: the folder is read-only. Choose another.")


def _is_part_of(target: Path, source: str) -> bool:
    """`source` is a file, a folder of parts, or a glob of either."""
    matches = [source] if os.path.exists(source) else glob.glob(source, recursive=True)
    places = [target, *target.resolve().parents]
    return any(place.samefile(match) for match in filter(os.path.exists, matches) for place in places)


@contextlib.contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turns a failed write inside into an error that names `path`, the cause and the cure."""
    try:
        yield
    except OSError as error:
        # On a full disk another path is no cure: a run that moves leaves its key and account behind.
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "Free some space, then run the same command to resume." if full else "Choose another path."
        raise InputError(f"Cannot write {path}: {error.strerror}. {cure}") from error


def write_stream(
    path: str | os.PathLike[str], parts: Iterable[bytes], *, durable: bool = False, spare: Path | None = None
) -> None:
    """Replaces `path` in one step, so that a reader sees the old file or the new one, whole.

    With `durable`, the new one survives a power cut from the moment that this returns. A `spare`
    file in the same folder is used up as the draft, which saves allocating its blocks.
    """
    target = Path(os.path.realpath(path))
    draft = spare or target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    with writing(path):
        if target.exists() and not target.is_file():  # A pipe or device cannot be replaced.
            target.write_bytes(b"".join(parts))
            return
        try:
            with draft.open("r+b" if spare else "xb") as file:
                file.writelines(parts)
                file.truncate()
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
        if durable:
            sync_folder(target.parent)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    write_stream(path, [text.encode()])


def write_json(path: str | os.PathLike[str], document: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(document, indent=2, allow_nan=False) + "\n")


def create_secret(path: Path, text: str) -> None:
    """Creates a file that only its owner can read, whole or not at all. Of two racing writers one wins."""
    with writing(path):
        with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=f".{path.name}.") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(file.name, path)
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Makes the folder's list of names survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(folder: Path, *, wait: bool) -> Iterator[None]:
    """Keeps other processes and threads out of `folder`. Without `wait`, it refuses one that is in use.

    The lock is on a regular file, because NFS does not share a directory's lock between hosts.
    """
    with writing(folder):
        descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another process is running from {folder}. Stop it first.") from None
        yield
    finally:
        os.close(descriptor)
