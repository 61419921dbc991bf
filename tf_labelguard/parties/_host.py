"""The active party's side of the conversation: the greeting, matching, and which run is served."""

import functools
import secrets
from collections.abc import Sequence
from typing import Any

from tf_labelguard.parties import _protocol
from tf_labelguard.parties._active_runs import ActiveRun, ActiveRuns
from tf_labelguard.parties._cut import CutSpec
from tf_labelguard.parties._groups import MOST_GROUPS
from tf_labelguard.parties._ids import IdSet
from tf_labelguard.parties._listener import Answers
from tf_labelguard.parties._matching import Matching, begin_matching
from tf_labelguard.parties._protocol import Disagreement, Refusal
from tf_labelguard.tabular._table import listing

_SPELLING = "Check that both sides spell their IDs alike: case, spaces and leading zeros count."


class Host:
    """One process trains at most one run, so a partner cannot ask for another.

    Attributes:
        run: The run on offer, if there is one yet.
        is_greeted, is_confirmed: Whether the partner has been offered it, and told that it is finished.
    """

    def __init__(self, runs: ActiveRuns) -> None:
        self._runs, self._terms, self._ids = runs, runs.terms, runs.spool.ids
        self._matching: Matching | None = None
        self.run: ActiveRun | None = runs.resumable()
        self.is_greeted = self.is_confirmed = False

    @property
    def answers(self) -> Answers:
        def serialised(answer: Any, request: Any) -> bytes:
            return bytes(answer(request).SerializeToString())

        replies = {"Hello": self.hello, "Match": self.match, "Group": self.group, "Evaluate": self.evaluate}
        return {
            "Train": self.train,
            **{name: functools.partial(serialised, f) for name, f in replies.items()},
        }

    def hello(self, request: Any) -> Any:
        if request.protocol == 1:
            self._check_released_greeting(request)
        else:
            self._check_greeting(request)
        if self.run and request.declined_run == self.run.id:
            self._let_go(self.run)
        if self.run and request.matched_run in ("", self.run.id):
            _protocol.require_version(request, self.run.protocol)
            if list(request.groups) != list(self.run.settings.groups) and not self.run.is_finished:
                raise Disagreement(
                    "This run began with other `groups`. Name those, or give a new `run_name`."
                )
        elif request.matched_run:  # After a restart there is no such matching, and the partner begins again.
            self.run = self._end_matching(request)
        elif self._terms.match == "exact":
            self.run = self._runs.begin(secrets.token_hex(8), request.protocol, self._ids, request.groups)
        else:
            self._matching = begin_matching(self._terms.match, self._ids, request.rows, self._runs.folder)
            return _protocol.Plan(
                protocol=_protocol.VERSION,
                run=self._matching.run,
                matching=True,
                rows=self._matching.stated_rows,
                sequence=self._runs.next_sequence(),
            )
        self.is_greeted = True
        return self.run.plan()

    def match(self, request: Any) -> Any:
        _protocol.require_version(request, _protocol.VERSION)
        return self._matching_for(request.run).exchange(request)

    def group(self, request: Any) -> Any:
        if (tokens := self._run_for(request).tokens) is None:
            raise Refusal("This run takes no groups.")
        tokens.add(request)
        return _protocol.MatchReply()

    def train(self, request: Any) -> bytes:
        run = self._run_for(request)
        if run.is_finished:
            raise Refusal("This run is finished, and no step is answered twice.")
        return run.answerer.train(request)

    def evaluate(self, request: Any) -> Any:
        run = self._run_for(request)
        if not run.is_finished:
            run.answerer.evaluate(request)
        self.is_confirmed = run.is_finished
        return _protocol.Receipt(finished=run.is_finished)

    def _check_groups(self, named: Sequence[str]) -> None:
        terms = self._terms
        if not terms.needs_groups and named:
            raise Disagreement(
                "Only the passive party has `groups`. Leave them out, or choose `guard=pooled`."
            )
        if terms.needs_groups and not 0 < len(named) <= MOST_GROUPS:
            raise Disagreement(
                f"Pooled labels need `groups` on the passive side: 1 to {MOST_GROUPS} of its columns to "
                "count by."
            )
        if terms.groups and sorted(terms.groups) != sorted(named):
            raise Disagreement(
                f"The active party expects the `groups` {listing(terms.groups)}. Name the same."
            )

    def _check_released_greeting(self, request: Any) -> None:
        if self._terms.needs_groups or request.groups:
            raise Disagreement("The passive party speaks protocol 1, which has no groups. Upgrade it.")
        if self._terms.match != "exact" or self._terms.warm_start or not self._runs.cut.matrix_width:
            raise Disagreement(
                "The passive party speaks protocol 1, which has no matching, no warm start and a cut of one "
                "matrix. Upgrade its tf_labelguard."
            )
        if request.rows != len(self._ids) or request.ids_digest != self._runs.text_order.digest:
            raise self._other_ids(request)

    def _check_greeting(self, request: Any) -> None:
        _protocol.require_version(request, _protocol.VERSION)
        terms, cut = self._terms, CutSpec.from_messages(request.cut)
        if request.match != terms.match:
            raise Disagreement(f"The active party has `match={terms.match}`. Give both sides the same.")
        if request.warm_start != terms.warm_start:
            raise Disagreement("Only one party has `warm_start`. Give it to both or to neither.")
        if not self._runs.cut.fits(cut):
            raise Disagreement(
                f"The parties' cuts differ: {self._runs.cut} at the active party, and "
                f"{ascii(str(cut))[1:-1]:.300} at the passive one. Nothing was trained. Give both the same "
                "`model` and `cut`."
            )
        self._check_groups(request.groups)
        if terms.match == "exact" and request.ids_digest != self._ids.digest:
            raise self._other_ids(request)

    def _other_ids(self, request: Any) -> Disagreement:
        hint = f"{_SPELLING} " if request.rows == len(self._ids) else ""
        return Disagreement(
            f"The parties' IDs differ: {len(self._ids):,} rows at the active party, and {request.rows:,} at "
            f"the passive one. Nothing was trained. {hint}Give both sides the same IDs, or `match=intersect`."
        )

    def _let_go(self, run: ActiveRun) -> None:
        """With matching, a run also depends on the partner's rows, and only it knows that they changed."""
        costs_nothing = not run.settings.groups and (self._terms.has_proof or not run.next_step)
        if self._terms.match == "exact" or run.is_open or not (run.is_finished or costs_nothing):
            raise Disagreement(
                f"The active party has answered {run.next_step} steps of a run for which the passive party "
                "has no state with these rows. Use its earlier data and `out`, or start the active party "
                "with a new `run_name`."
            )
        self.run = None

    def _matching_for(self, run: str) -> Matching:
        if self._matching is None or self._matching.run != run:
            raise _protocol.MatchingLost("The active party is not matching for this run. Greet it again.")
        return self._matching

    def _end_matching(self, request: Any) -> ActiveRun:
        examples: IdSet = self._matching_for(request.matched_run).examples()
        if len(examples) < _protocol.LEAST_ROWS:
            raise Disagreement(
                f"Only {len(examples):,} rows matched, and training needs {_protocol.LEAST_ROWS}. {_SPELLING}"
            )
        if examples.digest != request.ids_digest:
            raise Refusal("The parties matched different IDs. Start the passive party again.")
        run = self._runs.begin(request.matched_run, _protocol.VERSION, examples, request.groups)
        self._matching = None
        return run

    def _run_for(self, request: Any) -> ActiveRun:
        _protocol.require_version(request, self.run.protocol if self.run else request.protocol)
        if self.run is None or request.run != self.run.id:
            raise Refusal("The active party is in another run. Start the passive party again.")
        return self.run
