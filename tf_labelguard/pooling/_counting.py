"""Takes one pass over the caller's rows, and counts the positives of each token.

The sensitivity is enforced here, whatever tokens arrive: a label is 0 or 1, a row has one token in each
column, each column is counted apart, and an ID is counted once.
"""

import hashlib
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard.pooling._release import BATCH_CELLS, EXAMPLE, INDEX
from tf_labelguard.pooling._tokens import as_tokens, distinct, find, row_hashes, token_columns

MOST_TOKENS = 50_000_000


class TokenSpool:
    """The rows of one call, in a scratch file."""

    def __init__(self, batches: Iterable[tuple[Any, ...]], file: IO[bytes]) -> None:
        self._file, self.rows, self.has_ids = file, 0, False
        self.columns: list[str] = []
        token_digest, label_digest = hashlib.sha256(), hashlib.sha256()
        for batch in batches:
            records = self._records(*batch)
            token_digest.update(records["tokens"].tobytes())
            label_digest.update(records["label"].tobytes())
            file.write(records.tobytes())
            self.rows += len(records)
        if not self.rows:
            raise InputError("There are no rows to pool. Give at least one.")
        # In row order. If counts were compared, a partner could swap two rows' tokens, and see from
        # whether the release is reused that their labels are equal.
        self.digests = [token_digest.hexdigest(), label_digest.hexdigest()]

    def _records(self, groups: Any, labels: Any, ids: Any = None) -> np.ndarray:
        columns = token_columns(groups)
        if not self.columns:
            self.columns, self.has_ids = list(columns), ids is not None
            self._record = np.dtype([("tokens", "<i8", (len(columns),)), ("label", "u1"), ("id", "<i8")])
        if (list(columns), ids is not None) != (self.columns, self.has_ids):
            raise InputError("Every batch must have the same groups, and either all or none must have IDs.")
        records = np.zeros(len(columns[self.columns[0]]), self._record)
        records["tokens"] = np.stack(list(columns.values()), axis=1)
        records["label"] = binary(labels, len(records))
        if ids is not None:
            records["id"] = example_ids(ids, len(records))
        return records

    def _batches(self, chosen: np.ndarray | None = None) -> Iterator[np.ndarray]:
        self._file.seek(0)
        size = BATCH_CELLS // len(self.columns)
        for start in range(0, self.rows, size):
            records = np.frombuffer(self._file.read(size * self._record.itemsize), self._record)
            yield records if chosen is None else records[chosen[start : start + size]]

    def examples(self) -> tuple[np.ndarray, np.ndarray]:
        """The first row of each ID, in the order of the IDs, and its position."""
        examples, start = np.empty(self.rows, EXAMPLE), 0
        for records in self._batches():
            part, start = examples[start : start + len(records)], start + len(records)
            part["id"], part["label"] = records["id"], records["label"]
            part["tokens"] = row_hashes(records["tokens"])
        ids, positions = np.unique(examples["id"], return_index=True)
        if len(ids) < self.rows:
            first_tokens = examples["tokens"][positions][np.searchsorted(ids, examples["id"])]
            if others := np.count_nonzero(first_tokens != examples["tokens"]):
                warnings.warn(
                    f"{others:,} of {self.rows:,} rows have the ID of an earlier row with other groups, and "
                    "only an ID's first row is counted. Give each example an ID of its own.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return examples[positions], positions

    def vocabularies(self, chosen: np.ndarray | None) -> list[np.ndarray]:
        """Each column's tokens among the `chosen` rows, sorted."""
        found: list[list[np.ndarray]] = [[] for _ in self.columns]
        for records in self._batches(chosen):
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

    def count(
        self, chosen: np.ndarray | None, vocabularies: list[np.ndarray], rows_path: Path
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows and the true positives of all columns' tokens. Writes each row's places among them."""
        offsets = np.cumsum([0, *map(len, vocabularies)])
        rows, positives = np.zeros((2, offsets[-1]), np.int64)
        with rows_path.open("wb") as file:
            for records in self._batches(chosen):
                columns = zip(vocabularies, records["tokens"].T, strict=True)
                places = np.stack([find(*column)[0] for column in columns], axis=1) + offsets[:-1]
                np.add.at(rows, places.ravel(), 1)
                np.add.at(positives, places[records["label"] == 1].ravel(), 1)
                file.write(places.astype(INDEX).tobytes())
        return rows, positives


def binary(labels: Any, rows: int) -> np.ndarray:
    values = np.asarray(labels)
    if values.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"labels has the shape {values.shape}, and groups has {rows:,} rows. Give one label for each "
            "row, and groups as [rows, columns] or as a dict of columns."
        )
    if values.dtype.kind not in "biufO" or not ((values == 0) | (values == 1)).all():
        raise InputError("Pooled labels must all be 0 or 1, since the noise hides a change of 1 and no more.")
    return values.reshape(-1).astype(np.uint8)


def example_ids(ids: Any, rows: int) -> np.ndarray:
    if getattr(getattr(ids, "dtype", None), "kind", "") == "f":
        raise InputError("ids are floats, which round long IDs together. Give them as integers or text.")
    if len(numbers := as_tokens("ids", ids)) != rows:
        raise InputError(f"There are {len(numbers):,} ids for {rows:,} rows. Give one for each row.")
    return numbers
