"""One attack's scores, summed per example."""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np

from tf_labelguard.attacks._attack import Scored
from tf_labelguard.attacks._auc import chance_deviation
from tf_labelguard.attacks._leak import Leak, measure
from tf_labelguard.attacks._pool import MOST_SCORES, Standardiser, Window, select
from tf_labelguard.attacks._pooling import CLEAR_SIGMAS, orientation

_ENTRY = np.dtype(
    [("score", "f8"), ("turned", "f8"), ("batch", "i8"), ("label", "?"), ("canary", "?"), ("repeated", "?")],
    align=True,
)
_SUMS = ("score", "turned")  # As the attack gave them, and with each batch's sign repaired.
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # Odd, so distinct IDs get distinct keys.
_LEAST_TO_MERGE = 32_768
_MOST_PENDING_BATCHES = 2048


class Ledger:
    """A table sorted by scrambled ID, merged in bulk. An entry has the label of its last sighting.

    With a window it keeps the lowest keys only: a fixed sample of the examples, each with all its sightings.
    """

    def __init__(self, window: Window | None, *, calibrated: bool) -> None:
        self._window = window
        self._calibrated = calibrated
        self._standardise = Standardiser()
        self._keys, self._entries = np.empty(0, np.uint64), np.empty(0, _ENTRY)
        self._pending: list[tuple[np.ndarray, np.ndarray]] = []
        self._pending_rows = 0

    def add(self, scored: Scored) -> None:
        assert scored.ids is not None
        if not len(scored.ids):
            return
        entries = np.zeros(len(scored.ids), _ENTRY)
        scores = scored.scores if self._calibrated else self._standardise(scored.scores)
        entries["score"], entries["batch"] = scores, scored.batch
        entries["turned"] = scores * orientation(scored.scores, scored.labels, entries["batch"])
        entries["label"], entries["canary"] = scored.labels, scored.canaries
        self._pending.append((scored.ids * _SCRAMBLE, entries))
        self._pending_rows += len(entries)
        due = self._pending_rows >= max(_LEAST_TO_MERGE, len(self._keys) // 4)
        if due or len(self._pending) >= _MOST_PENDING_BATCHES:
            self._merge()

    def leak(self, provisional: Sequence[Scored], *, canaries: bool, since: int) -> Leak | None:
        if provisional:
            draft = deepcopy(self)
            for scored in provisional:
                draft.add(scored)
            return draft.leak([], canaries=canaries, since=since)
        self._merge()
        entries = self._entries[self._entries["repeated"]]
        entries = entries[select(entries, self._window, canaries=canaries, since=since)]
        plain, turned = (measure(entries[column], entries["label"]) for column in _SUMS)
        if plain is None or turned is None:
            return None
        clear = 0.5 + CLEAR_SIGMAS * chance_deviation(turned.positives, turned.negatives)
        return turned if turned.auc > max(plain.auc, clear) else plain

    def _merge(self) -> None:
        if not self._pending:
            return
        keys, entries = _total(*(np.concatenate(parts) for parts in zip(*self._pending, strict=True)))
        self._pending, self._pending_rows = [], 0
        places = np.searchsorted(self._keys, keys)
        seen = places < len(self._keys)
        seen[seen] = self._keys[places[seen]] == keys[seen]
        for column in _SUMS:
            entries[column][seen] += self._entries[column][places[seen]]
        entries["repeated"] |= seen
        self._entries[places[seen]] = entries[seen]
        if not seen.all():
            most = None if self._window is None else MOST_SCORES
            self._keys = np.insert(self._keys, places[~seen], keys[~seen])[:most]
            self._entries = np.insert(self._entries, places[~seen], entries[~seen])[:most]


def _total(keys: np.ndarray, sightings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One entry per key, in key order."""
    distinct, from_end, owners, counts = np.unique(
        keys[::-1], return_index=True, return_inverse=True, return_counts=True
    )
    entries = sightings[::-1][from_end]
    for column in _SUMS:
        entries[column] = np.bincount(owners, sightings[column][::-1])
    entries["repeated"] = counts > 1
    return distinct, entries
