"""One attack's scores over many batches: in order of arrival, or summed for each example."""

from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from tf_labelguard.attacks._across_batches import CLEAR_SIGMAS, orientation, pooled_leak
from tf_labelguard.attacks._attack import Scored
from tf_labelguard.attacks._auc import chance_deviation
from tf_labelguard.attacks._leak import Leak, measure

MOST_SCORES = 500_000
_LEAST_TO_STANDARDISE = 32
_TRIMMED_SHARE = 0.05

_ROW = np.dtype(
    [
        ("score", "f8"),
        ("raw", "f8"),
        ("canary_score", "f8"),
        ("batch", "i8"),
        ("id", "u8"),
        ("has_id", "?"),
        ("label", "?"),
        ("canary", "?"),
    ],
    align=True,
)
_ENTRY = np.dtype(
    [("score", "f8"), ("turned", "f8"), ("batch", "i8"), ("label", "?"), ("canary", "?"), ("repeated", "?")],
    align=True,
)
_SUMS = ("score", "turned")  # As the attack gave them, and with each batch's sign repaired.
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # Odd, so distinct IDs get distinct keys.
_LEAST_TO_MERGE = 32_768
_MOST_PENDING_BATCHES = 2048


class Window(NamedTuple):
    """A result pools the newest batches that hold this many rows, and this many of each class."""

    rows: int
    per_class: int


class Standardiser:
    """Gives the bulk of a batch's scores mean 0 and variance 1. A tiny batch borrows the rows before it."""

    def __init__(self, recent: np.ndarray | None = None) -> None:
        self.recent = np.empty(0) if recent is None else recent

    def basis(self, scores: np.ndarray) -> np.ndarray:
        """The values that set this batch's scale."""
        basis = np.concatenate([self.recent, scores])[-max(len(scores), _LEAST_TO_STANDARDISE) :]
        self.recent = basis[-_LEAST_TO_STANDARDISE:].copy()
        return basis

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        basis = self.basis(scores)
        if not len(scores) or basis.min() == basis.max():
            return np.zeros_like(scores)
        # Otherwise one huge row, or whether the batch has a positive, would set the scale of all the others.
        bulk = np.clip(basis, *np.quantile(basis, [_TRIMMED_SHARE, 1 - _TRIMMED_SHARE]))
        spread = bulk.std() if bulk.min() < bulk.max() else basis.std()
        return (scores - bulk.mean()) / (spread or 1.0)


class RecentScores:
    """Keeps scores in order of arrival; with a window, only those that a result can still use."""

    def __init__(self, window: Window | None, *, calibrated: bool) -> None:
        self._window = window
        self._calibrated = calibrated
        self._standardise = Standardiser()
        self._rows = np.empty(0, _ROW)
        self._size = 0

    def add(self, scored: Scored) -> None:
        new = self._tabulate(scored, self._standardise)
        if self._size + len(new) <= len(self._rows):
            self._rows[self._size : self._size + len(new)] = new
            self._size += len(new)
            return
        kept = self._trim(np.concatenate([self._rows[: self._size], new]))
        self._size = len(kept)
        self._rows = np.empty(self._size + self._size // 4 + 1024, _ROW)
        self._rows[: self._size] = kept

    def leak(self, provisional: Sequence[Scored], *, canaries: bool, since: int) -> Leak | None:
        rows = self._rows[: self._size]
        if provisional:
            standardise = Standardiser(self._standardise.recent)
            rows = np.concatenate([rows, *(self._tabulate(scored, standardise) for scored in provisional)])
        if self._window is not None:
            rows = rows[-MOST_SCORES:]
        chosen = select(rows, self._window, canaries=canaries, since=since)
        scores, raw, labels, batches = (rows[column][chosen] for column in ("score", "raw", "label", "batch"))
        if canaries and not np.isnan(canary_scores := rows["canary_score"][chosen]).any():
            scores = raw = canary_scores
        ids = rows["id"][chosen] if rows["has_id"][chosen].all() else None
        return pooled_leak(scores, raw, labels, batches, ids)

    def _tabulate(self, scored: Scored, standardise: Standardiser) -> np.ndarray:
        rows = np.empty(len(scored.scores), _ROW)
        rows["score"] = scored.scores if self._calibrated else standardise(scored.scores)
        rows["raw"], rows["batch"] = scored.scores, scored.batch
        rows["label"], rows["canary"] = scored.labels, scored.canaries
        rows["id"], rows["has_id"] = (0, False) if scored.ids is None else (scored.ids, True)
        rows["canary_score"] = np.nan
        if scored.canary_scores is not None:
            rows["canary_score"][scored.canaries] = scored.canary_scores
        return rows

    def _trim(self, rows: np.ndarray) -> np.ndarray:
        if self._window is None:
            return rows
        rows = rows[-MOST_SCORES:]
        first = _window_start(rows, self._window, canaries=bool(rows["canary"].any()))
        return rows[np.searchsorted(rows["batch"], first) :]


def select(rows: np.ndarray, window: Window | None, *, canaries: bool, since: int) -> np.ndarray:
    """Marks the rows that a result pools. They have `batch`, `label` and `canary`, in any order."""
    if window is not None:
        since = max(since, _window_start(rows, window, canaries=canaries))
    chosen = rows["batch"] >= since
    return chosen & rows["canary"] if canaries else chosen


def _window_start(rows: np.ndarray, window: Window, *, canaries: bool) -> int:
    def reaching(batches: np.ndarray, count: int) -> int:
        return int(np.partition(batches, -count)[-count]) if len(batches) >= count else 0

    counted = rows["canary"] if canaries else True
    classes = (rows["batch"][counted & (rows["label"] == label)] for label in (False, True))
    return min(reaching(rows["batch"], window.rows), *(reaching(each, window.per_class) for each in classes))


class ExampleSums:
    """Each example's summed scores, sorted by scrambled ID. An entry has the label of its last sighting.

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
