"""One party's durable state: its latest checkpoint and, for the active party, the steps since."""

import fcntl
import io
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tf_labelguard._errors import InputError
from tf_labelguard._files import sync_folder, write_bytes, write_json, write_stream

_FORMAT = 1


class Answered(NamedTuple):
    digest: bytes  # SHA-256 of the embedding.
    embedding: bytes
    gradient: bytes


class Store:
    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self.folder, self._lock = folder, os.open(folder, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise InputError(f"Another process is running from {folder}. Stop it first.") from None
        except OSError as error:
            raise InputError(
                f"Cannot keep state in {folder}: {error.strerror}. Choose another --out."
            ) from None
        self._drop_drafts()

    def _drop_drafts(self) -> None:
        self._spares: list[Path] = []
        for draft in self.folder.glob(".*.tmp"):
            draft.unlink()

    def close(self) -> None:
        self._drop_drafts()
        os.close(self._lock)

    def _damaged(self, name: str) -> InputError:
        return InputError(
            f"{self.folder / name} is damaged, or from a newer tf_labelguard. Restore it, upgrade, "
            "or start a new run with another --out."
        )

    def document(self, name: str) -> dict[str, Any] | None:
        if not (path := self.folder / name).exists():
            return None
        try:
            if (document := json.loads(path.read_bytes()))["format"] == _FORMAT:
                return dict(document)
        except (ValueError, KeyError, TypeError):
            pass
        raise self._damaged(name)

    def save_document(self, name: str, document: Mapping[str, Any]) -> None:
        write_json(self.folder / name, {**document, "format": _FORMAT}, durable=True)

    def checkpoint(self) -> tuple[int, dict[str, np.ndarray] | None]:
        """The step that comes next, and the state before it."""
        if not (path := self.folder / "checkpoint.npz").exists():
            return 0, None
        try:
            with np.load(path) as arrays:
                if arrays["format"] == _FORMAT:
                    return int(arrays["step"]), dict(arrays)
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
            pass
        raise self._damaged(path.name)

    def save_checkpoint(self, step: int, state: Mapping[str, Any]) -> None:
        np.savez(buffer := io.BytesIO(), **state, step=step, format=_FORMAT)
        write_bytes(self.folder / "checkpoint.npz", buffer.getvalue(), durable=True)
        spent = [path for path in self.folder.glob("*.step") if int(path.stem) < step]
        self._spares += [path.rename(path.with_name(f".{path.name}.tmp")) for path in spent]
        sync_folder(self.folder)  # So that a power cut cannot bring back an old name with new contents.

    def record(self, step: int, answered: Answered) -> None:
        spare = self._spares.pop() if self._spares else None
        write_stream(self.folder / f"{step}.step", [bytes([_FORMAT]), *answered], durable=True, spare=spare)

    def recorded(self, step: int) -> Answered | None:
        if not (path := self.folder / f"{step}.step").exists():
            return None
        data = path.read_bytes()
        if data[:1] != bytes([_FORMAT]):
            raise self._damaged(path.name)
        middle = 33 + (len(data) - 33) // 2
        return Answered(data[1:33], data[33:middle], data[middle:])
