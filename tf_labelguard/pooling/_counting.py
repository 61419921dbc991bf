"""Takes one pass over the caller's rows, and turns the positives of each token into a noisy count.

The sensitivity is enforced here, whatever tokens arrive: a label is 0 or 1, a row has one token in each
column, each column is counted apart, and the weights of one example's or one user's rows add up to at most 1.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.random import Generator

from tf_labelguard._base._errors import InputError
from tf_labelguard.pooling import _noise
from tf_labelguard.pooling._release import BATCH_CELLS, TOKEN, CountRelease, Header
from tf_labelguard.pooling._tokens import distinct, find, row_hashes, token_columns
from tf_labelguard.privacy._rows import Rows

MOST_TOKENS = 50_000_000
# The groups, the labels, and what names the rows. That may hold their public "weights" too.
Batch = tuple[Any, Any, Mapping[str, Any]]


class TokenSpool:
    """The rows of one call: their tokens and labels in a scratch file, and their names in memory.

    Attributes:
        columns: The groups' names, sorted. `given_columns` has them in the caller's order.
        weights: Public ones, scaled to at most 1. Rows of weight 0 are left out.
        token_hashes: One number for each row's tokens.
    """

    def __init__(self, batches: Iterable[Batch], file: IO[bytes]) -> None:
        self._file = file
        self.columns: list[str] = []
        parts = [*map(self._spool, batches)]
        if not sum(len(weights) for _, weights, _ in parts):
            raise InputError("There are no rows to pool. Give at least one, with a weight above 0.")
        names, weights, hashes = zip(*parts, strict=True)
        self.names = Rows._make(map(_joined, zip(*names, strict=True)))
        self.weights, self.token_hashes = np.concatenate(weights), np.concatenate(hashes)
        self.weights /= max(1.0, self.weights.max())

    def _spool(self, batch: Batch) -> tuple[Rows, np.ndarray, np.ndarray]:
        """Writes a batch's records, and returns its names, weights and token hashes."""
        groups, labels, names = batch
        columns = token_columns(groups)
        if not self.columns:
            self.columns = list(columns)
            self.given_columns = [*map(str, groups)] if isinstance(groups, Mapping) else self.columns
            self._record = np.dtype([("tokens", "<i8", (len(columns),)), ("label", "u1")])
        if list(columns) != self.columns:
            raise InputError("Every batch must have the same groups.")
        records = np.zeros(len(columns[self.columns[0]]), self._record)
        np.stack(list(columns.values()), axis=1, out=records["tokens"])
        records["label"] = _binary(labels, len(records))
        rows = Rows.named(names, len(records))
        if rows.given_ids is not None and rows.given_ids.dtype.kind not in "iu":
            rows = rows._replace(given_ids=None)  # Texts would fill the memory.
        weights = _public_weights(names.get("weights"), len(records))
        (kept,) = np.nonzero(weights)
        self._file.write(records[kept].data)
        return rows.take(kept), weights[kept], row_hashes(records["tokens"])[kept]

    def batches(self, shares: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The records of the rows whose share is not 0, with those shares."""
        self._file.seek(0)
        size = BATCH_CELLS // len(self.columns)
        for start in range(0, len(shares), size):
            records = np.frombuffer(self._file.read(size * self._record.itemsize), self._record)
            own = shares[start : start + size]
            yield records[own > 0], own[own > 0]

    def count(self, shares: np.ndarray, sum_kl: float, into: CountRelease, seeded: Generator | None) -> None:
        """Writes the noisy counts. `shares` are the rows' weights in steps of the grid, or 0 if left out."""
        vocabularies = self._vocabularies(shares)
        sizes = [len(vocabulary) for vocabulary in vocabularies]
        offsets = np.cumsum([0, *sizes])
        rows, positives = np.zeros((2, offsets[-1]), np.int64)

        def counted() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for records, own in self.batches(shares):
                columns = zip(vocabularies, records["tokens"].T, strict=True)
                places = np.stack([find(*column)[0] for column in columns], axis=1) + offsets[:-1]
                for column in places.T:
                    np.add.at(rows, column, own)
                    np.add.at(positives, column, own * records["label"])
                yield places, own

        into.write_rows(counted())
        true_counts = np.split(positives, offsets[1:-1])
        true_counts.append(true_counts[0].sum(keepdims=True))
        all_rows = int(shares.sum()) / _noise.GRID
        variances = _noise.variances(sum_kl, _noise.column_weights(sizes, all_rows))
        *noisy, total = (_noise.add_noise(*each, seeded) for each in zip(true_counts, variances, strict=True))
        tokens = np.empty(offsets[-1], TOKEN)
        tokens["token"], tokens["noisy"] = np.concatenate(vocabularies), np.concatenate(noisy)
        tokens["rows"] = rows / _noise.GRID
        header = Header(self.columns, all_rows, sizes, variances, int(total[0]))
        into.finish(tokens, header, self.names.ids[shares > 0])

    def _vocabularies(self, shares: np.ndarray) -> list[np.ndarray]:
        """Each column's tokens among the counted rows, sorted."""
        found: list[list[np.ndarray]] = [[] for _ in self.columns]
        for records, _ in self.batches(shares):
            for parts, column in zip(found, records["tokens"].T, strict=True):
                parts.append(distinct(column))
                if sum(map(len, parts)) > 2 * len(parts[0]):
                    parts[:] = [distinct(*parts)]
            if sum(len(parts[0]) for parts in found) > MOST_TOKENS:
                raise InputError(
                    f"The groups have over {MOST_TOKENS:,} tokens. Leave out columns that are nearly unique: "
                    "a group of one row learns nothing."
                )
        return [distinct(*parts) for parts in found]


def shares_of(weights: np.ndarray, rows_of_owner: np.ndarray | int) -> np.ndarray:
    """Rounded down to the grid, so that all of an owner's rows move a count by at most 1."""
    return np.floor(weights.astype(np.float64) * _noise.GRID).astype(np.int64) // rows_of_owner


def _binary(labels: Any, rows: int) -> np.ndarray:
    values = np.asarray(labels)
    if values.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"labels has the shape {values.shape}, and groups has {rows:,} rows. Give one label for each "
            "row, and groups as [rows, columns] or as a dict of columns."
        )
    if values.dtype.kind not in "biufO" or not ((values == 0) | (values == 1)).all():
        raise InputError("Pooled labels must all be 0 or 1, since the noise hides a change of 1 and no more.")
    return values.reshape(-1).astype(np.uint8)


def _public_weights(given: Any, rows: int) -> np.ndarray:
    weights = np.ones(rows, np.float32) if given is None else np.asarray(given, np.float32).reshape(-1)
    if len(weights) != rows or not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError("Public weights must be one finite number of at least 0 for each row.")
    return weights


def _joined(parts: tuple[np.ndarray | None, ...]) -> np.ndarray | None:
    given = [part for part in parts if part is not None]
    if 0 < len(given) < len(parts):
        raise InputError("Every batch must name its rows alike: the same type of IDs, and of users.")
    return np.concatenate(given) if given else None
