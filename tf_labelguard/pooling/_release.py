"""A release on disk: noisy counts, and the tokens of the rows that they count. It holds no true label."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from tf_labelguard._base._files import sync_folder
from tf_labelguard._base._ids import ID_NUMBER
from tf_labelguard._base._store import Store
from tf_labelguard.pooling._noise import GRID
from tf_labelguard.privacy._account import CURE, FORMAT
from tf_labelguard.privacy._opening import make_folder

BATCH_CELLS = 2**20
TOKEN = np.dtype([("token", "<i8"), ("rows", "<f8"), ("noisy", "<i8")])
_INDEX = np.dtype("<i4")


@dataclass(frozen=True)
class Header:
    """What a release says of itself.

    Attributes:
        columns: The names of the groups.
        rows: The sum of the rows' weights.
        sizes: The number of tokens in each column.
        variances: Of the noise on each column's counts, and last on the total.
        noisy_total: The weight of the positives, with its noise, in steps of the grid.
    """

    columns: list[str]
    rows: float
    sizes: list[int]
    variances: list[float]
    noisy_total: int


class CountRelease:
    """The release in the folder `name` of an account's folder. Each file is checked before it is used."""

    def __init__(self, account_folder: Path, name: str) -> None:
        self.name, self._store = name, Store(account_folder / name, name, version=FORMAT, cure=CURE)
        self._has_checked_rows = False

    @classmethod
    def create(cls, account_folder: Path) -> "CountRelease":
        """An empty one. It counts only once the account lists it, so what a crash leaves was never used."""
        name = f"pooled/{secrets.token_hex(8)}"
        make_folder(account_folder / name)
        sync_folder(account_folder)
        return cls(account_folder, name)

    def write_rows(self, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        """As `rows` gives them, but with the weights in steps of the grid."""
        self._store.write("rows", (np.column_stack(batch).astype(_INDEX).tobytes() for batch in batches))

    def finish(self, tokens: np.ndarray, header: Header, ids: np.ndarray) -> None:
        """`ids` are the rows' hashed IDs, or empty if they are not known."""
        self._store.write("ids", [ids.tobytes()])
        self._store.write("tokens", [tokens.tobytes()])
        self._store.save_document("release.json", asdict(header))

    @cached_property
    def header(self) -> Header:
        return Header(**self._store.document("release.json"))

    def tokens(self) -> list[np.ndarray]:
        """For each column, its tokens in order, with the weight of their rows and their noisy counts."""
        return np.split(np.frombuffer(self._store.read("tokens"), TOKEN), np.cumsum(self.header.sizes)[:-1])

    def rows(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of [rows, columns] indices into the tokens of all columns, and of the rows' weights."""
        if not self._has_checked_rows:
            self._has_checked_rows = sum(map(len, self._store.stream("rows"))) > 0
        width = len(self.header.columns) + 1
        with (self._store.folder / "rows").open("rb") as file:
            while rows := len(cells := np.fromfile(file, _INDEX, BATCH_CELLS // width * width)) // width:
                batch = cells[: rows * width].reshape(rows, width)  # The checksum follows the last row.
                yield batch[:, :-1], batch[:, -1] / GRID

    def tokens_of(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of these hashed IDs that it counted, and their tokens as [rows, columns]."""
        stored = np.frombuffer(self._store.read("ids"), ID_NUMBER)
        is_wanted, tokens = np.isin(stored, ids), np.concatenate(self.tokens())["token"]
        found, start = [np.empty((0, len(self.header.columns)), np.int64)], 0
        for places, _ in self.rows() if is_wanted.any() else ():
            found.append(tokens[places[is_wanted[start : start + len(places)]]])
            start += len(places)
        return stored[is_wanted], np.concatenate(found)
