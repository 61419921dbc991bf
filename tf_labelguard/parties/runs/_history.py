"""What the earlier runs in one `out` mean for the next: where it starts, its key, and what may be stated."""

import dataclasses
import functools
import hashlib
import math
from pathlib import Path

from tf_labelguard._base._errors import InputError
from tf_labelguard.guards._sum_kl import auc_bound
from tf_labelguard.parties.rows._ids import IdSet
from tf_labelguard.parties.rows._reading import USERS
from tf_labelguard.parties.rows._spool import Spool
from tf_labelguard.parties.runs._folder import CHECKPOINT, ENCODER, RUN, SENT, Runs, RunStore
from tf_labelguard.parties.runs._terms import ActiveTerms
from tf_labelguard.privacy import PrivacyStatement
from tf_labelguard.privacy._account import Account, Mark
from tf_labelguard.privacy._opening import open_account

KEY = "labels.key"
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
    """The active party's terms and rows, beside its earlier runs.

    The key's account knows what guards with a proof have spent. The rest is known only here.

    Attributes:
        feature_names: The columns that the head may read.
        key_file: The one under `out`, unless the user gave a `SplitModel` its own.
    """

    def __init__(self, terms: ActiveTerms, runs: Runs, spool: Spool) -> None:
        self.terms, self.runs, self.spool = terms, runs, spool
        helpers = {USERS, terms.looks} - set(terms.spec.named_columns)
        self.feature_names = [name for name in spool.feature_names if name not in helpers]
        self.key_file = Path(getattr(terms.chosen_guard, "key_file", None) or runs.folder / KEY)
        self.account_dir: str | None = getattr(terms.chosen_guard, "account_dir", None)
        self._store = runs.shared_store(_MARK_CURE)
        self._account: Account | None = None

    @functools.cached_property
    def revision(self) -> int:
        """The one that was asked for, or else that of the last run under a guard with a proof."""
        if self.terms.revision is not None or not self.terms.has_proof:
            return self.terms.revision or 0
        settings = (run.readable(RUN) for run in reversed(self.runs.all()))
        return next((each["revision"] for each in settings if each.get("has_proof")), 0)

    @functools.cached_property
    def tag(self) -> str:
        """A run is known by its terms, its model and the rows' IDs and features. No label enters that."""
        spool, is_log = self.spool, self.terms.match == "partner"
        rows = () if is_log else (spool.ids.digest, spool.feature_names, spool.features_digest)
        described = self.terms.identity(self.revision), self.terms.spec.signature, rows
        return hashlib.sha256(repr(described).encode()).hexdigest()[:16]

    def parent(self) -> RunStore | None:
        """The run that a warm start goes on from. Its files are checked, so that damage shows early."""
        if not self.terms.warm_start:
            return None
        if (parent := self.runs.last_published()) is None:
            raise InputError(
                f"`warm_start`: {self.runs.out} holds no finished run. Check `out`, or leave `warm_start` "
                "out for the first run."
            )
        for name in (RUN, ENCODER):
            parent.document(name)
        parent.read(CHECKPOINT)
        return parent

    def require_account(self) -> None:
        """Refuses a key or account that is missing, or older than the runs here."""
        if not self.terms.has_proof:
            return
        if not self.key_file.exists() and any(run.readable(RUN).get("has_proof") for run in self.runs.all()):
            raise InputError(
                f"The label key {self.key_file} is missing. Restore it with its account from a backup. A new "
                "key would randomise every label afresh, and spend epsilon again."
            )
        mark = Mark(**self._store.document(_MARK)) if self._store.has(_MARK) else Mark()
        self._account = open_account(self.key_file, self.account_dir, mark)
        self.mark_account()

    def mark_account(self) -> None:
        """Notes how far the account has come."""
        if self._account is not None:
            self._store.save_document(_MARK, self._account.mark()._asdict())

    def require_passes_left(self, examples: IdSet) -> None:
        if self.terms.sum_kl and self._sum_kl_of(examples) > self.terms.sum_kl_left:
            raise InputError(
                "Earlier runs in this `out` have sent some of these rows as often as `passes` allowed, and "
                "more noise would average away. Train on new rows, or use label DP, where a repeat costs "
                "nothing. For windows that overlap, give `passes` from the first day on."
            )

    def amended(self, statement: PrivacyStatement, current: RunStore, examples: IdSet) -> PrivacyStatement:
        """The guard's statement, with what only `out` and the terms can tell."""
        terms, runs = self.terms, [current, *self._answered_runs()]
        more = [_MATCH_ASSUMPTIONS[terms.match]] if terms.match in _MATCH_ASSUMPTIONS else []
        if terms.has_proof:
            if not all(map(_has_proof, runs)):
                return _without_bound(statement)
            more.append(_FAILURE)
            if terms.partners > 1:
                more.append(_COLLUSION.format(terms.partners))
        elif terms.sum_kl:
            if not all(run.readable(RUN).get("sum_kl") for run in runs):
                return _without_bound(statement)
            total = round(self._sum_kl_of(examples), 12)
            statement = dataclasses.replace(statement, sum_kl=total, max_auc=auc_bound(total))
        return dataclasses.replace(statement, assumptions=(*statement.assumptions, *more))

    def _sum_kl_of(self, examples: IdSet) -> float:
        """The most that the runs so far can have used on any one of these rows."""
        total = 0.0
        for run in self._answered_runs():
            used = run.readable(RUN).get("sum_kl", math.inf if run.has(SENT) else None)
            if used and any(examples.holds(numbers).any() for numbers in run.ids(SENT).chunks()):
                total += used
        return total

    def _answered_runs(self) -> list[RunStore]:
        return [run for run in self.runs.all() if run.has_answers()]


def _has_proof(run: RunStore) -> bool:
    """Only a run without one keeps the IDs that it sent, which tells if its settings are lost."""
    return bool(run.readable(RUN).get("has_proof", not run.has(SENT)))


def _without_bound(statement: PrivacyStatement) -> PrivacyStatement:
    facts = "mechanism", "unit", "positive_rate", "tensors", "inputs", "public"
    return PrivacyStatement(**{name: getattr(statement, name) for name in facts}, assumptions=(_NO_BOUND,))
