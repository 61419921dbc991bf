"""The active party's side of the conversation: how long it listens, and which run it serves to whom."""

import time
from typing import Any

from tf_labelguard._base._errors import InputError
from tf_labelguard.monitor import LeakBudgetExceeded
from tf_labelguard.parties.matching._groups import MOST_GROUPS
from tf_labelguard.parties.matching._matching import MOST_CHUNK_BYTES, NOT_MATCHING, OFFERS_CURE, Matching
from tf_labelguard.parties.rows._ids import IdSet
from tf_labelguard.parties.runs._active import SPELLING, ActiveRun, begin_run, seats_of
from tf_labelguard.parties.runs._history import History
from tf_labelguard.parties.runs._label_checks import note_poor_match
from tf_labelguard.parties.wire import _protocol
from tf_labelguard.parties.wire._listener import Listener
from tf_labelguard.parties.wire._protocol import Disagreement, GreetAgain, Message, Refusal
from tf_labelguard.tabular._table import listing

_LINGER_SECONDS = 10  # After a restart of a published run, for a partner who missed the last receipt.
_POLL_SECONDS = 0.1
_OWN_ERROR = "It stopped on an error, which it shows. When that is mended, run the same command to resume."
_FAILED = (
    "The run failed at the active party, which shows the cause, and no side publishes it. To try the same "
    "rows again, give the active party a new `run_name`."
)
_DRY = "This was a dry run, and nothing was trained. Run all sides again, without `dry_run`."


class Host:
    """One process trains at most one run, so a partner cannot ask for another.

    A method for a request returns None while other partners are still to send theirs.
    """

    def __init__(self, history: History) -> None:
        terms, runs = history.terms, history.runs
        self._history, self._terms, self._ids = history, terms, history.spool.ids
        store = runs.latest(history.tag)
        self._earlier = ActiveRun(history, store) if store else None
        self._was_published = bool(self._earlier and self._earlier.is_published)
        self._run = None if self._was_published and terms.warm_start else self._earlier  # The one on offer.

        # For the run that is to begin.
        parent = None if self._run else history.parent()
        self._seats, self._matches = seats_of(parent) if parent else {}, dict[str, IdSet]()
        offers = runs.shared_store(OFFERS_CURE)
        self._matching = Matching(terms.match, self._ids, offers, runs.next_sequence(), history.tag)

        # The partners who are ready to publish, who have published, and who need no more from this process.
        self._ready, self._published, self._dismissed = set[str](), set[str](), set[str]()
        self._last_refusal, self._seconds = "", terms.timeout
        self._breach: LeakBudgetExceeded | None = None
        if terms.match != "partner":  # Otherwise the partner may yet come with new rows.
            self._raise_failure()
            if self._run and self._was_published:
                self._seconds = min(terms.timeout, _LINGER_SECONDS)
        if terms.match == "exact" and store is None:
            history.require_passes_left(self._ids)

    def listen(self) -> dict[str, Any]:
        """Answers until all partners are dismissed, or none was answered for too long. Returns the result."""
        terms, identify, last_words = self._terms, self._terms.seating.identify, None
        most_bytes = max(terms.spec.cut.most_bytes(terms.batch_size), 2 * MOST_CHUNK_BYTES)
        listener = Listener(terms.address, terms.tls, identify, self._answer, terms.partners, most_bytes)
        try:
            if terms.on_listen:
                terms.on_listen(listener.port)
            self._answer_all(listener)
        except ValueError:
            if not self._published:  # Such a partner must wait, or it would begin another run.
                last_words = Refusal(_OWN_ERROR)
            raise
        finally:
            listener.close(last_words)
        return self._result()

    def _answer_all(self, listener: Listener) -> None:
        heard_at, shown = time.monotonic(), None
        while len(self._dismissed) < self._terms.partners and time.monotonic() - heard_at < self._seconds:
            try:
                if (run := self._run) and not run.is_over and (run.next_step, run.schedule.steps) != shown:
                    shown = run.next_step, run.schedule.steps
                    if self._terms.on_step:
                        self._terms.on_step(*shown)
                    run.get_ready()
                if listener.answer_next(_POLL_SECONDS):
                    heard_at, self._last_refusal = time.monotonic(), ""
            except LeakBudgetExceeded as breach:
                assert self._run is not None
                self._run.fail(str(breach))
                self._breach = breach
                listener.answer_held()
            except Refusal as refusal:
                self._last_refusal = str(refusal)
                if isinstance(refusal, Disagreement) and not (self._run and self._run.is_open):
                    raise  # But nobody can end a run that is being trained.

    def _result(self) -> dict[str, Any]:
        run, terms = self._run, self._terms
        if terms.match == "partner" and not self._dismissed and run and (run.failure or run.labels_differ):
            raise self._silence()  # A new day's log, whose partner never came.
        self._raise_failure()
        if terms.dry_run and run and run.has_files and len(self._dismissed) == terms.partners:
            return run.counts
        if run is None or not run.is_published:
            raise self._silence()
        if run is self._earlier and self._was_published and not terms.warm_start:
            changed = ", with other labels" if run.labels_differ else ""
            terms.notify(
                f"Nothing was trained: this run had finished already{changed}. Give `warm_start` to train on."
            )
        return run.publish()

    def _raise_failure(self) -> None:
        if self._run and self._run.failure:
            raise self._breach or InputError(
                f"The run failed, and no side published it. {self._run.failure} Later runs start from the "
                "last good one. To try the same rows again, give a new `run_name`."
            )

    def _silence(self) -> InputError:
        partners = self._terms.partners
        who = "The passive party" if partners == 1 else f"At least one of the {partners} `partners`"
        causes = f" The last request was refused: {self._last_refusal}" if self._last_refusal else ""
        if names := self._terms.seating.strangers:
            causes += f" A certificate for {names!a:.300} was turned away; if it is a partner's, give `peer`."
        return InputError(
            f"{who} sent nothing usable for {self._terms.timeout:g} s. Check its output, its address and any "
            f"certificates, then run the same command to resume.{causes}"
        )

    def _answer(self, method: str, partner: str, request: Message) -> bytes | None:
        if method == "Step":
            return self._run_for(partner, request).step(partner, request)
        methods = {"Hello": self._hello, "Match": self._match, "Group": self._group, "Finish": self._finish}
        reply = methods[method](partner, request)
        return None if reply is None else bytes(reply.SerializeToString())

    def _hello(self, partner: str, greeting: Message) -> Message | None:
        self._check_greeting(greeting)
        if self._run and greeting.declined_run == self._run.id:
            self._let_go(self._run)
        if self._run is None:
            seat = self._seats[partner] = self._terms.seating.seat(partner, greeting, self._seats)
            if self._terms.match == "exact":
                self._matches[partner] = self._ids
            elif not greeting.matched_run:
                self._matches.pop(partner, None)
                return self._matching.begin(seat.place, greeting.rows)
            elif partner not in self._matches:  # A greeting that waits is tried after every other call.
                self._matches[partner] = self._matching.end(seat.place, greeting)
            if len(self._matches) < self._terms.partners:
                return None
            self._run = self._begin()
        elif greeting.matched_run not in ("", self._run.id):
            raise GreetAgain(NOT_MATCHING)
        seat = self._terms.seating.seat(partner, greeting, self._run.seats)
        if seat != self._run.seats[partner] and not self._run.is_over:
            raise Disagreement(
                "This run began with another `cut` or `groups`. Give those, or a new `run_name`."
            )
        self._seconds = self._terms.timeout
        return self._run.greet(partner)

    def _match(self, partner: str, request: Message) -> Message:
        return self._matching.exchange(
            self._seats[partner].place if partner in self._seats else None, request
        )

    def _group(self, partner: str, request: Message) -> Message:
        if (tokens := self._run_for(partner, request).tokens.get(partner)) is None:
            raise Refusal("This partner named no groups.")
        tokens.add(request)
        return _protocol.ChunkReply()

    def _finish(self, partner: str, request: Message) -> Message | None:
        """The partners publish once every side has staged its export, and this side once they all have."""
        if self._run is None and self._earlier and self._earlier.id == request.run:
            self._run = self._earlier  # The partner missed the last receipt.
        run = self._run_for(partner, request)
        if not run.is_over and run.next_step < run.schedule.steps:
            raise Refusal(f"Only {run.next_step} of {run.schedule.steps} steps are done.")
        self._ready.add(partner)
        if not run.is_over and len(self._ready) < self._terms.partners:
            return None
        run.conclude()
        self._run_for(partner, request)  # It may have failed just now.
        if request.published:
            self._published.add(partner)
            if not run.is_published and len(self._published) < self._terms.partners:
                return None
            run.publish()
            self._dismissed.add(partner)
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
            hint = f"{SPELLING} " if greeting.rows == len(self._ids) else ""
            raise Disagreement(
                f"The parties' IDs differ: {len(self._ids):,} rows at the active party, and "
                f"{greeting.rows:,} at the passive one. Nothing was trained. {hint}Give all sides the same "
                "IDs, or `match=intersect`."
            )

    def _let_go(self, run: ActiveRun) -> None:
        """With a log of conversions, only the partner knows whether the rows of a run have changed."""
        costs_nothing = self._terms.has_proof or run.is_over or not run.next_step
        if self._terms.match != "partner" or run.is_open or not costs_nothing:
            raise Disagreement(
                "The active party has a run for which the passive party has no state with these rows. Use "
                "its earlier data and `out`, or start the active party with a new `run_name`."
            )
        self._run = None

    def _begin(self) -> ActiveRun:
        history, terms = self._history, self._terms
        seats = {partner: self._seats[partner] for partner in self._matches}
        self._terms.seating.require_whole_cut(seats)
        groups = [name for seat in seats.values() for name in seat.groups]
        if terms.needs_groups and not 0 < len(groups) <= MOST_GROUPS:
            raise Disagreement(
                f"Pooled labels need `groups` on the passive side: 1 to {MOST_GROUPS} of its columns to "
                "count by."
            )
        if terms.groups and set(terms.groups) != set(groups):
            raise Disagreement(
                f"The active party expects the `groups` {listing(terms.groups)}. Name the same."
            )
        run = begin_run(history, self._matching.run, seats, self._matches, history.parent())
        self._matching.close()
        if terms.match == "partner":
            note_poor_match(history, run.counts["positives"], run.counts["rows_matched"])
        return run

    def _run_for(self, partner: str, request: Message) -> ActiveRun:
        if self._run is None or request.run != self._run.id or partner not in self._run.seats:
            raise Refusal(
                "The request names another run than the active party's. Start the passive party again."
            )
        if self._run.failure or self._terms.dry_run:
            self._dismissed.add(partner)
            raise Refusal(_FAILED if self._run.failure else _DRY)
        return self._run
