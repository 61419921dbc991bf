"""What a receiver can be shown of a record: one release, its edits, or two versions of the extractor."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tf_labelguard.serving.internal import SEED_INPUT

Extractor = Callable[[Mapping[str, np.ndarray]], Mapping[str, Any]]  # A release, or an export's `predict`.
_CHUNK_ROWS = 4096


class Receiver:
    """Gives `Draw`s. In one draw, all releases of a record have the same seed, as its owner would send."""

    def __init__(
        self, extractor: Extractor, inputs: Mapping[str, np.ndarray], *, takes_seeds: bool, seed: int
    ) -> None:
        self._extractor, self._inputs, self._takes_seeds = extractor, inputs, takes_seeds
        self._rng = np.random.default_rng(
            seed
        )  # These seeds only serve the measurement, which should repeat.

    def records(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        records = {name: values[rows] for name, values in self._inputs.items()}
        if self._takes_seeds:
            records[SEED_INPUT] = self._rng.integers(-(2**63), 2**63, (len(rows), 2))
        return records

    def once(self, rows: np.ndarray) -> np.ndarray:
        return _features(self._extractor, self.records(rows))

    def edited(self, rows: np.ndarray, column: str, releases: int) -> np.ndarray:
        """A record, and copies of it whose `column` is another row's."""
        records, values = self.records(rows), self._inputs[column]
        edits = ({**records, column: self._rng.choice(values, len(rows))} for _ in range(releases - 1))
        features = np.array([_features(self._extractor, each) for each in (records, *edits)])
        return np.hstack([features.mean(0), features[0] - features[1] if releases == 2 else features.std(0)])

    def with_version(self, rows: np.ndarray, other: Extractor) -> np.ndarray:
        records = self.records(rows)
        return np.hstack([_features(self._extractor, records), _features(other, records)])


def _features(extractor: Extractor, records: Mapping[str, np.ndarray]) -> np.ndarray:
    rows = len(next(iter(records.values())))
    chunks = (
        {name: x[at : at + _CHUNK_ROWS] for name, x in records.items()} for at in range(0, rows, _CHUNK_ROWS)
    )
    return np.concatenate([np.asarray(extractor(chunk)["features"]) for chunk in chunks]).reshape(rows, -1)
