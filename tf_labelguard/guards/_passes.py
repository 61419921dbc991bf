"""Follows `fit` for label DP: it counts passes over data that has no IDs, and keeps the account on disk."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

from tf_labelguard.guards._guard import FitWatch, Guard
from tf_labelguard.privacy._account import Account
from tf_labelguard.privacy._randomized_response import RandomizedResponse

_MAY_REPEAT = (
    "An epoch of this data set holds each example at most once. Without ids= a repeat cannot be seen, and "
    "each one would spend epsilon again."
)


class PassWatch(FitWatch):
    def __init__(
        self,
        guard: Guard,
        source: RandomizedResponse,
        epsilon: float,
        *,
        may_repeat: bool,
        backup_dir: str | None,
    ) -> None:
        super().__init__(guard)
        self._source, self._accountant, self._epsilon = source, source.accountant, epsilon
        self._may_repeat, self._pass_is_paid = may_repeat, False
        # With no key to keep the account beside, it goes beside the backup that a restart resumes from.
        if backup_dir is not None and source.keyring.key_file is None:
            self._accountant.also_record_in(Account(Path(backup_dir) / "labelguard.account"))

    def begin_pass(self) -> None:
        self._pass_is_paid = False
        self._source.check_new_pass(self._epsilon)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """The pass is open only inside a step, so an interrupted `fit` leaves no free one."""
        counts_passes = not self._source.uses_ids
        was_paid = self._pass_is_paid
        self._source.syncs_each_step = False
        try:
            self._source.exchange()
            if counts_passes:
                self._accountant.declare_pass(paid=was_paid)
            yield
            self._guard.check()
        finally:
            self._source.syncs_each_step = True
            if counts_passes:
                self._pass_is_paid = self._accountant.end_pass()
                if not was_paid:
                    self._accountant.settle()
                    self._warn_of_repeats()

    def _warn_of_repeats(self) -> None:
        if self._may_repeat and not self._source.uses_ids:
            self._may_repeat = False
            self._accountant.account.note(_MAY_REPEAT)
            warnings.warn(
                "Label DP counts each epoch as one pass. If this data set repeats an example within an "
                "epoch, the stated epsilon is too low. Pass ids=, and repeats cost nothing.",
                RuntimeWarning,
                stacklevel=2,
            )

    def end_epoch(self) -> dict[str, float]:
        self._guard.check()
        self._accountant.settle()
        return {"epsilon": self._accountant.account.total().stated_epsilon}

    def close(self) -> None:
        self._accountant.also_record_in(None)
        self._accountant.account.sync()
