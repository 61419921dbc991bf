"""A folder of checksummed files. Each checksum covers the file's name, so none can stand in for another."""

import contextlib
import io
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import write_stream, writing

_TRAILER_BYTES = 5  # A CRC-32 and the format.
_READ_BYTES = 2**23


class Store:
    """Writes files atomically, and refuses one that is missing, damaged or from a newer release.

    Args:
        name: Enters every checksum, so that a file of another store is refused too.
        version: Of the format that this store writes.
        cure: What the user can do about a damaged file.
    """

    def __init__(self, folder: Path, name: str, *, version: int, cure: str) -> None:
        self.folder, self.name, self._version, self._cure = folder, name, version, cure

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def damage(self, name: str, cause: str) -> InputError:
        return InputError(f"{self.folder / name} is {cause}. {self._cure}")

    def write(self, name: str, parts: Iterable[bytes], *, spare: Path | None = None) -> None:
        write_stream(self.folder / name, self._sealed(name, parts), durable=True, spare=spare)

    def overwrite(self, name: str, data: bytes) -> None:
        """In place and unsynced, so only for a fixed few bytes that may lag after a power cut."""
        with writing(self.folder / name), (self.folder / name).open("r+b") as file:
            file.write(b"".join(self._sealed(name, [data])))

    def read(self, name: str) -> bytes:
        return b"".join(self.stream(name))

    def stream(self, name: str) -> Iterator[bytes]:
        """The contents in parts. Damage is raised after the last, so use none before then."""
        with self._open(name) as file:
            left, checksum = os.fstat(file.fileno()).st_size - _TRAILER_BYTES, self._first_checksum(name)
            while left > 0 and (part := file.read(min(left, _READ_BYTES))):
                left, checksum = left - len(part), zlib.crc32(part, checksum)
                yield part
            if file.read() != self._trailer(checksum):
                raise self.damage(name, "damaged: its checksum does not match")

    def document(self, name: str) -> dict[str, Any]:
        with self._open(name) as file:
            data = file.read()
        is_newer = False
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
            document = json.loads(data)
            is_newer = document.pop("format") > self._version
            document.pop("checksum", None)
            if data == self._sealed_json(name, document):
                return dict(document)
        if is_newer:
            raise self.damage(name, "damaged, or from a newer tf_labelguard, to which you can upgrade")
        raise self.damage(name, "damaged: its checksum does not match")

    def save_document(self, name: str, document: Mapping[str, Any]) -> None:
        write_stream(self.folder / name, [self._sealed_json(name, document)], durable=True)

    def _open(self, name: str) -> io.BufferedReader:
        try:
            return (self.folder / name).open("rb")
        except FileNotFoundError:
            raise self.damage(name, "missing") from None
        except OSError as error:
            raise self.damage(name, f"unreadable: {error.strerror}") from None

    def _first_checksum(self, name: str) -> int:
        return zlib.crc32(f"{self.name}/{name}".encode())

    def _sealed(self, name: str, parts: Iterable[bytes]) -> Iterator[bytes]:
        checksum = self._first_checksum(name)
        for part in parts:
            checksum = zlib.crc32(part, checksum)
            yield part
        yield self._trailer(checksum)

    def _sealed_json(self, name: str, document: Mapping[str, Any]) -> bytes:
        checksum = zlib.crc32(json.dumps(document).encode(), self._first_checksum(name))
        sealed = {"format": self._version, "checksum": f"{checksum:08x}", **document}
        return json.dumps(sealed).encode() + b"\n"

    def _trailer(self, checksum: int) -> bytes:
        return checksum.to_bytes(4, "little") + bytes([self._version])
