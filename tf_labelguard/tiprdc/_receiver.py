"""What a receiver can be shown of a record: one release, its edits, or two versions of the extractor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tf_labelguard.serving._seeds import SEED_INPUT

Extractor = Callable[[Mapping[str, np.ndarray]], Mapping[str, Any]]  # A release, or an export's `predict`.
_CHUNK_ROWS = 4096
_NEARLY_ALL = 0.95


class Receiver:
    """Gives `Draw`s. In one draw, all releases of a record have the same seed, as its owner would send."""

    def __init__(
        self, extractor: Extractor, inputs: Mapping[str, np.ndarray], *, takes_seeds: bool, seed: int
    ) -> None:
        self._extractor, self._inputs, self._takes_seeds = extractor, inputs, takes_seeds
        self._rng = np.random.default_rng(seed)  # These seeds serve a measurement, which should repeat.

    def records(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        records = {name: values[rows] for name, values in self._inputs.items()}
        if self._takes_seeds:
            records[SEED_INPUT] = self._rng.integers(-(2**63), 2**63, (len(rows), 2))
        return records

    def once(self, rows: np.ndarray) -> np.ndarray:
        return _features(self._extractor, self.records(rows))

    def edited(self, rows: np.ndarray, column: str, releases: int) -> np.ndarray:
        """A record, and copies of it with another value in `column`."""
        records = self.records(rows)
        edits = (self._edit(records, column) for _ in range(releases - 1))
        features = np.array([_features(self._extractor, each) for each in (records, *edits)])
        return np.hstack([features.mean(0), features[0] - features[1] if releases == 2 else features.std(0)])

    def column_to_edit(self, columns: Sequence[str], rows: np.ndarray) -> str:
        """The first whose edit gives nearly every record a new release, or else the one that comes closest.

        An edit that the extractor cannot see, such as one within a bin, would read as no further leak.
        """
        records = self.records(rows[:_CHUNK_ROWS])
        before, shares = _features(self._extractor, records), {}
        for column in columns:
            shares[column] = (_features(self._extractor, self._edit(records, column)) != before).any(1).mean()
            if shares[column] >= _NEARLY_ALL:
                break
        return max(shares, key=shares.__getitem__)

    def _edit(self, records: Mapping[str, np.ndarray], column: str) -> dict[str, np.ndarray]:
        values = np.unique(self._inputs[column])
        places = np.searchsorted(values, records[column])
        others = places + self._rng.integers(1, max(len(values), 2), places.shape)
        return {**records, column: values[others % len(values)]}

    def with_version(self, rows: np.ndarray, other: Extractor) -> np.ndarray:
        records = self.records(rows)
        return np.hstack([_features(self._extractor, records), _features(other, records)])


def _features(extractor: Extractor, records: Mapping[str, np.ndarray]) -> np.ndarray:
    rows = len(next(iter(records.values())))
    chunks = (
        {name: x[at : at + _CHUNK_ROWS] for name, x in records.items()} for at in range(0, rows, _CHUNK_ROWS)
    )
    return np.concatenate([np.asarray(extractor(chunk)["features"]) for chunk in chunks]).reshape(rows, -1)
