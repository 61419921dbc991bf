"""What the earlier runs in one `out` mean for the next: its key, its revision, and what may be stated."""

import dataclasses
import math
from pathlib import Path

from tf_labelguard._base._errors import InputError
from tf_labelguard.guards._sum_kl import auc_bound
from tf_labelguard.parties.rows._ids import IdSet
from tf_labelguard.parties.runs._folder import RUN, SENT, Runs, RunStore, readable
from tf_labelguard.parties.runs._record import has_answers
from tf_labelguard.parties.runs._terms import Terms
from tf_labelguard.privacy import PrivacyStatement
from tf_labelguard.privacy._account import Account, Mark
from tf_labelguard.privacy._opening import open_account

KEY = "labels.key"
_SLACK = 1 + 1e-9  # For rounding.
_MARK = "mark.json"
_MARK_CURE = (
    "Restore it from a backup. Or delete it, if the key's account has not been put back to an older copy."
)
_MATCH_ASSUMPTIONS = {
    "intersect": "That an ID is among our rows, which the partner learns, tells nothing of its label.",
    "partner": "The partner does not learn from our timing how large the conversion log is.",
}
_COLLUSION = (
    "All {} partners get their gradients from the same private labels, so this holds even if they collude."
)
_FAILURE = "Whether the served head stayed finite, which the partner learns, tells nothing of a label."
_NO_BOUND = "A run in this folder sent gradients that this guard does not count, so no bound is stated."


class History:
    """The key's account knows what guards with a proof have spent. The rest is known only here."""

    def __init__(self, runs: Runs, terms: Terms) -> None:
        self._runs, self._terms = runs, terms
        self._store = runs.shared_store(_MARK_CURE)
        self._account: Account | None = None
        self.key_file: Path = terms.own_key_file or runs.folder / KEY

    def revision(self) -> int:
        """The one that was asked for, or else that of the last run under a guard with a proof."""
        if self._terms.revision is not None or not self._terms.has_proof:
            return self._terms.revision or 0
        settings = (readable(run, RUN) for run in reversed(self._runs.all()))
        return next((each["revision"] for each in settings if each.get("has_proof")), 0)

    def require_account(self) -> None:
        """Refuses a key or account that is missing, or older than the runs here."""
        if not self._terms.has_proof:
            return
        if not self.key_file.exists() and any(
            readable(run, RUN).get("has_proof") for run in self._runs.all()
        ):
            raise InputError(
                f"The label key {self.key_file} is missing. Restore it with its account from a backup. A new "
                "key would randomise every label afresh, and spend epsilon again."
            )
        mark = Mark(**self._store.document(_MARK)) if self._store.has(_MARK) else Mark()
        self._account = open_account(self.key_file, self._terms.account_dir, mark)
        self.mark_account()

    def mark_account(self) -> None:
        """Notes how far the account has come."""
        if self._account is not None:
            self._store.save_document(_MARK, self._account.mark()._asdict())

    def require_passes_left(self, examples: IdSet) -> None:
        if (sum_kl := self._terms.sum_kl) and sum_kl.of_run + self._sum_kl_of(
            examples
        ) > sum_kl.limit * _SLACK:
            raise InputError(
                "Earlier runs in this `out` have sent some of these rows as often as `passes` allowed, and "
                "more noise would average away. Train on new rows, or use label DP, where a repeat costs "
                "nothing. For windows that overlap, give `passes` from the first day on."
            )

    def amended(self, statement: PrivacyStatement, current: RunStore, examples: IdSet) -> PrivacyStatement:
        """The guard's statement, with what only `out` and the terms can tell."""
        terms, runs = self._terms, [current, *self._answered_runs()]
        more = [_MATCH_ASSUMPTIONS[terms.match]] if terms.match in _MATCH_ASSUMPTIONS else []
        if terms.has_proof:
            if not all(map(_has_proof, runs)):
                return _without_bound(statement)
            more.append(_FAILURE)
            if terms.partners > 1:
                more.append(_COLLUSION.format(terms.partners))
        elif terms.sum_kl:
            if not all(readable(run, RUN).get("sum_kl") for run in runs):
                return _without_bound(statement)
            total = round(self._sum_kl_of(examples), 12)
            statement = dataclasses.replace(statement, sum_kl=total, max_auc=auc_bound(total))
        return dataclasses.replace(statement, assumptions=(*statement.assumptions, *more))

    def _sum_kl_of(self, examples: IdSet) -> float:
        """The most that the runs so far can have used on any one of these rows."""
        total = 0.0
        for run in self._answered_runs():
            used = readable(run, RUN).get("sum_kl", math.inf if run.has(SENT) else None)
            if used and any(examples.holds(numbers).any() for numbers in run.ids(SENT).chunks()):
                total += used
        return total

    def _answered_runs(self) -> list[RunStore]:
        return list(filter(has_answers, self._runs.all()))


def _has_proof(run: RunStore) -> bool:
    """Only a run without one keeps the IDs that it sent, which tells if its settings are lost."""
    return bool(readable(run, RUN).get("has_proof", not run.has(SENT)))


def _without_bound(statement: PrivacyStatement) -> PrivacyStatement:
    return PrivacyStatement(
        mechanism=statement.mechanism,
        unit=statement.unit,
        positive_rate=statement.positive_rate,
        tensors=statement.tensors,
        inputs=statement.inputs,
        public=statement.public,
        assumptions=(_NO_BOUND,),
    )
