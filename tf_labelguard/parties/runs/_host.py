"""The active party's side of the conversation: the greeting, matching, and which run is served."""

import secrets
from collections.abc import Callable, Mapping

from tf_labelguard.parties.matching._groups import MOST_GROUPS
from tf_labelguard.parties.matching._matching import (
    ByIntersection,
    ByPartnersRows,
    FirstOffers,
    Matched,
    Matching,
    common_to_all,
)
from tf_labelguard.parties.matching._seats import Seat, Seating
from tf_labelguard.parties.rows._ids import IdSet
from tf_labelguard.parties.runs._active import ActiveRun, ActiveRuns, seats_of
from tf_labelguard.parties.wire import _protocol
from tf_labelguard.parties.wire._protocol import Disagreement, GreetAgain, Message, Refusal, RunFailed
from tf_labelguard.tabular._table import listing

_SPELLING = "Check that the sides spell their IDs alike: case and leading zeros count."
_OFFERS_CURE = "Restore it from a backup. If you delete it, the partner may match once more, with other IDs."
_FAILED = (
    "The run failed at the active party, which shows the cause, and no side publishes it. To try the same "
    "rows again, give the active party a new `run_name`."
)
_DRY = "This was a dry run, and nothing was trained. Run all sides again, without `dry_run`."


class Host:
    """One process trains at most one run, so a partner cannot ask for another.

    A method for a request returns None while other partners are still to send theirs.

    Attributes:
        run: The run on offer, if there is one yet.
        greeted, dismissed: The partners who were offered it, and those who need no more from this process.
        have_published: Those who have said so.
    """

    def __init__(
        self, runs: ActiveRuns, seating: Seating, *, is_dry_run: bool, on_begin: Callable[[ActiveRun], None]
    ) -> None:
        self._runs, self._seating, self._is_dry_run, self._on_begin = runs, seating, is_dry_run, on_begin
        self._terms, self._ids, self._folder = runs.terms, runs.spool.ids, runs.stored.folder
        self.run = self._published_before = runs.latest()
        if self.run and self.run.is_published and self._terms.warm_start:
            self.run = None
        parent = None if self.run else runs.parent()
        self._seats = seats_of(parent) if parent else {}  # For the run that is to begin.
        self._matchings: dict[str, Matching] = {}
        self._matches: dict[str, IdSet] = {}
        self._next_run = secrets.token_hex(8)
        if self._terms.match == "intersect":
            purpose = f"{runs.stored.next_sequence()}-{runs.tag}"
            self._offers = FirstOffers(runs.stored.shared_store(_OFFERS_CURE), purpose)
            self._next_run = self._offers.run
        self.greeted, self.dismissed = set[str](), set[str]()
        self._ready, self.have_published = set[str](), set[str]()

    @property
    def is_done(self) -> bool:
        return len(self.dismissed) == self._terms.partners

    def answer(self, method: str, partner: str, request: Message) -> bytes | None:
        if method == "Step":
            return self._run_for(partner, request).step(partner, request)
        methods = {"Hello": self._hello, "Match": self._match, "Group": self._group, "Finish": self._finish}
        reply = methods[method](partner, request)
        return None if reply is None else bytes(reply.SerializeToString())

    def _hello(self, partner: str, greeting: Message) -> Message | None:
        self._check_greeting(greeting)
        if self.run and greeting.declined_run == self.run.id:
            self._let_go(self.run)
        if self.run is None:
            self._seats[partner] = self._seating.seat(partner, greeting, self._seats)
            if self._terms.match == "exact":
                self._matches[partner] = self._ids
            elif greeting.matched_run:
                self._matches[partner] = self._end_matching(partner, greeting)
            else:
                return self._begin_matching(partner, greeting.rows)
            if len(self._matches) < self._terms.partners:
                return None
            self.run = self._begin()
        elif greeting.matched_run not in ("", self.run.id):
            raise GreetAgain("The active party is not matching for this run. Greet it again.")
        seat, stored = self._seating.seat(partner, greeting, self.run.seats), self.run.seats[partner]
        if seat != stored and not self.run.is_over:
            raise Disagreement(
                "This run began with another `cut` or `groups`. Give those, or a new `run_name`."
            )
        self.greeted.add(partner)
        return self.run.greet(partner)

    def _match(self, partner: str, request: Message) -> Message:
        return self._matching_for(partner, request.run).exchange(request)

    def _group(self, partner: str, request: Message) -> Message:
        if (tokens := self._run_for(partner, request).tokens.get(partner)) is None:
            raise Refusal("This partner named no groups.")
        tokens.add(request)
        return _protocol.ChunkReply()

    def _finish(self, partner: str, request: Message) -> Message | None:
        """The partners publish once every side has staged its export, and this side once they all have."""
        if self.run is None and self._published_before and self._published_before.id == request.run:
            self.run = self._published_before  # The partner missed the last receipt.
        run = self._run_for(partner, request)
        if not run.is_over and run.next_step < run.steps:
            raise Refusal(f"Only {run.next_step} of {run.steps} steps are done.")
        self._ready.add(partner)
        if not run.is_over and len(self._ready) < self._terms.partners:
            return None
        run.conclude()
        self._run_for(partner, request)
        if request.published:
            self.have_published.add(partner)
            if not run.is_published and len(self.have_published) < self._terms.partners:
                return None
            run.publish()
            self.dismissed.add(partner)
        return _protocol.Receipt()

    def _check_greeting(self, greeting: Message) -> None:
        terms = self._terms
        if greeting.protocol != _protocol.VERSION:
            raise Refusal(
                f"{_protocol.OTHER_VERSION} {_protocol.VERSION}, not {greeting.protocol}. Upgrade "
                "tf_labelguard on the side that has the older release."
            )
        if greeting.match != terms.match:
            raise Disagreement(f"The active party has `match={terms.match}`. Give all sides the same.")
        if greeting.warm_start != terms.warm_start:
            raise Disagreement("Only one party has `warm_start`. Give it to all or to none.")
        if greeting.groups and not terms.needs_groups:
            raise Disagreement(
                "Only the passive party has `groups`. Leave them out, or choose `guard=pooled`."
            )
        if terms.match == "exact" and greeting.ids_digest != self._ids.digest:
            hint = f"{_SPELLING} " if greeting.rows == len(self._ids) else ""
            raise Disagreement(
                f"The parties' IDs differ: {len(self._ids):,} rows at the active party, and "
                f"{greeting.rows:,} at the passive one. Nothing was trained. {hint}Give all sides the same "
                "IDs, or `match=intersect`."
            )

    def _check_groups(self, seats: Mapping[str, Seat]) -> None:
        named = [name for seat in seats.values() for name in seat.groups]
        if self._terms.needs_groups and not 0 < len(named) <= MOST_GROUPS:
            raise Disagreement(
                f"Pooled labels need `groups` on the passive side: 1 to {MOST_GROUPS} of its columns to "
                "count by."
            )
        if self._terms.groups and set(self._terms.groups) != set(named):
            raise Disagreement(
                f"The active party expects the `groups` {listing(self._terms.groups)}. Name the same."
            )

    def _let_go(self, run: ActiveRun) -> None:
        """With a log of conversions, only the partner knows whether the rows of a run have changed."""
        costs_nothing = self._terms.has_proof or run.is_over or not run.next_step
        if self._terms.match != "partner" or run.is_open or not costs_nothing:
            raise Disagreement(
                "The active party has a run for which the passive party has no state with these rows. Use "
                "its earlier data and `out`, or start the active party with a new `run_name`."
            )
        self.run = None

    def _begin_matching(self, partner: str, rows: int) -> Message:
        self._matches.pop(partner, None)
        is_log = self._terms.match == "partner"
        if is_log:
            self._matchings[partner] = ByPartnersRows(rows, self._folder)
        elif partner not in self._matchings or self._matchings[partner].rows != rows:
            place = min(self._seats[partner].tensors)
            self._matchings[partner] = ByIntersection(self._ids, rows, self._offers, place, self._folder)
        return _protocol.Plan(
            protocol=_protocol.VERSION,
            run=self._next_run,
            matching=True,
            rows=0 if is_log else len(self._ids),
            sequence=self._runs.stored.next_sequence(),
        )

    def _matching_for(self, partner: str, run: str) -> Matching:
        if partner not in self._matchings or run != self._next_run:
            raise GreetAgain("The active party is not matching for this run. Greet it again.")
        return self._matchings[partner]

    def _end_matching(self, partner: str, greeting: Message) -> IdSet:
        matches = self._matching_for(partner, greeting.matched_run).matches()
        if matches.digest != greeting.ids_digest:  # It ends the wait, or a partner could test guesses so.
            raise Disagreement("The parties matched different IDs. Start all sides again.")
        return matches

    def _begin(self) -> ActiveRun:
        seats = {partner: self._seats[partner] for partner in self._matches}
        self._seating.require_whole_cut(seats)
        self._check_groups(seats)
        is_exact = self._terms.match == "exact"
        matched = Matched(self._ids, {}) if is_exact else common_to_all(self._matches, self._folder)
        if len(matched.examples) < _protocol.LEAST_ROWS:
            raise Disagreement(
                f"Only {len(matched.examples):,} rows matched, and training needs {_protocol.LEAST_ROWS}. "
                f"{_SPELLING}"
            )
        run = self._runs.begin(self._next_run, seats, matched)
        self._matchings, self._matches = {}, {}
        self._on_begin(run)
        return run

    def _run_for(self, partner: str, request: Message) -> ActiveRun:
        if self.run is None or request.run != self.run.id or partner not in self.run.seats:
            raise Refusal(
                "The request names another run than the active party's. Start the passive party again."
            )
        if self.run.failure or self._is_dry_run:
            self.dismissed.add(partner)
            raise RunFailed(_FAILED if self.run.failure else _DRY)
        return self.run
