"""A release on disk: a folder that appears whole, never changes, and is checked when it is read."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import sync_folder, write_json

_FORMAT = 1
BATCH_CELLS = 2**20
TOKEN = np.dtype([("token", "<i8"), ("rows", "<i8"), ("noisy", "<i8")])
EXAMPLE = np.dtype([("id", "<i8"), ("tokens", "<u8"), ("label", "u1")])
INDEX = np.dtype("<i4")


@dataclass(frozen=True)
class Header:
    """What a release says of itself.

    Attributes:
        columns, sum_kl, revision, seed: The settings. Under others, the same rows are another release.
        rows: How many were counted.
        sizes: The number of tokens in each column.
        variances: Of the noise on each column's counts, and last on the total.
        noisy_total: The number of positives, with its noise, in steps of the grid.
        charge: How much it raised the sumKL of the most exposed example.
        replaces: Earlier releases whose rows it holds all of, by their numbers.
        digests: Without IDs, those of all rows' tokens and of all rows' labels. None with IDs.
    """

    columns: list[str]
    sum_kl: float
    revision: int
    seed: int | None
    rows: int
    sizes: list[int]
    variances: list[float]
    noisy_total: int
    charge: float
    replaces: list[int]
    digests: list[str] | None


class CountRelease:
    """`tokens` holds each column's tokens in order, and `rows` each row's places among them.

    With IDs, `examples` tells which rows are in it. Only that file and `digests` depend on true labels.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self.number = folder, int(folder.name)
        document = read_document(folder / "release.json")
        self._unchecked: dict[str, str] = document.pop("files")
        self.header = Header(**document)

    @classmethod
    def seal(cls, draft: Path, header: Header, folder: Path) -> "CountRelease":
        """Makes the files in `draft` a release that survives a power cut."""
        for path in draft.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        files = {path.name: _file_digest(path) for path in draft.iterdir()}
        write_document(draft / "release.json", {**asdict(header), "files": files})
        draft.rename(folder)
        sync_folder(folder.parent)
        return cls(folder)

    def tokens(self) -> list[np.ndarray]:
        """For each column, its tokens with their numbers of rows and their noisy counts."""
        return np.split(np.fromfile(self._checked("tokens"), TOKEN), np.cumsum(self.header.sizes)[:-1])

    def examples(self) -> np.ndarray:
        """In the order of their IDs."""
        return np.fromfile(self._checked("examples"), EXAMPLE)

    def rows(self) -> Iterator[np.ndarray]:
        """Batches of [rows, columns] indices into the tokens of all columns, one after another."""
        width = len(self.header.columns)
        with self._checked("rows").open("rb") as file:
            while len(batch := np.fromfile(file, INDEX, BATCH_CELLS // width * width)):
                yield batch.reshape(-1, width)

    def _checked(self, name: str) -> Path:
        path = self._folder / name
        if name in self._unchecked:
            if not path.is_file() or _file_digest(path) != self._unchecked[name]:
                raise damaged(path)
            del self._unchecked[name]
        return path


def write_document(path: Path, content: dict[str, Any]) -> None:
    write_json(path, {"format": _FORMAT, "content": content, "sha256": _checksum(content)}, durable=True)


def read_document(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
        is_newer = document["format"] > _FORMAT
        is_whole = is_newer or document["sha256"] == _checksum(document["content"])
    except (OSError, ValueError, KeyError, TypeError):
        raise damaged(path) from None
    if is_newer:
        raise InputError(f"{path} is from a newer tf_labelguard. Upgrade the package.")
    if not is_whole:
        raise damaged(path)
    return document["content"]


def damaged(path: Path) -> InputError:
    return InputError(
        f"{path}, a record of pooled labels, is missing or damaged. Restore it from a backup, which spends "
        "nothing. Counting its rows again would reveal more."
    )


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
