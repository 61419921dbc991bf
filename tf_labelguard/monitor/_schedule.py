"""Decides at which steps the monitor samples a batch, and at which it reports."""

import numpy as np

_WATCHED_PER_CLASS = 4096
_MOST_WATCHED_ROWS = 262_144
_REST_PER_WATCHED_STEP = 4  # So that a leak that hovers at its limit costs at most one step in five.


class Schedule:
    """Reports at steps 4, 16 and 64, and then at a fixed interval. A close watch samples every step."""

    def __init__(self, every: int) -> None:
        self._every = every
        self.reported_at = 0
        self._watch_start: int | None = None
        self._rows_before_watch = np.zeros(2, np.int64)
        self._rests_until = 0
        self._confirming = False

    def wants_sample(self, step: int) -> bool:
        return self._watch_start is not None or step >= self._due()

    def wants_report(self, step: int, has_enough_rows: bool) -> bool:
        """Small batches are sampled step after step, until the attacks have enough rows."""
        return step >= self._due() + (0 if has_enough_rows else self._every - 1)

    def reported(self, step: int, rows_by_class: np.ndarray, *, breached: bool, confirming: bool) -> None:
        """`confirming` asks for the next report at once, to settle a breach."""
        self.reported_at, self._confirming = step, confirming
        if self._watch_start is None:
            return
        rows = rows_by_class - self._rows_before_watch
        if breached or rows.min() >= _WATCHED_PER_CLASS or rows.sum() >= _MOST_WATCHED_ROWS:
            self._rests_until = step + _REST_PER_WATCHED_STEP * (step - self._watch_start)
            self._watch_start = None

    def watch_closely(self, step: int, rows_by_class: np.ndarray) -> None:
        if self._watch_start is None and step >= self._rests_until:
            self._watch_start, self._rows_before_watch = step, rows_by_class

    def _due(self) -> int:
        if self._confirming:
            gap = 1
        elif self._watch_start is not None:
            gap = (self.reported_at - self._watch_start) // 4 + 1
        else:
            # Not at step 1: an untrained head leaks little, and would dilute the window for long.
            gap = 4 * max(self.reported_at, 1) - self.reported_at
        return self.reported_at + min(gap, self._every)
