"""How long the active party listens, and what it says when it stops."""

import time
from collections.abc import Callable
from typing import Any

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._tls import Tls
from tf_labelguard.monitor import LeakBudgetExceeded
from tf_labelguard.parties.matching._matching import MOST_CHUNK_BYTES
from tf_labelguard.parties.matching._seats import Seating
from tf_labelguard.parties.runs._active import ActiveRuns
from tf_labelguard.parties.runs._host import Host
from tf_labelguard.parties.runs._label_checks import note_poor_match
from tf_labelguard.parties.wire._listener import Listener
from tf_labelguard.parties.wire._protocol import Disagreement, Refusal, RunFailed

_LINGER_SECONDS = 10  # After a restart of a published run, for a partner who missed the last receipt.
_POLL_SECONDS = 0.1
_OWN_ERROR = "It stopped on an error, which it shows. When that is mended, run the same command to resume."


class Conversation:
    """Answers the partners until all are dismissed, or none has been answered for too long."""

    def __init__(
        self,
        runs: ActiveRuns,
        seating: Seating,
        *,
        is_dry_run: bool,
        timeout: float,
        notify: Callable[[str], None],
    ) -> None:
        self._runs, self._seating, self._is_dry_run = runs, seating, is_dry_run
        self._timeout, self._notify, self._last_refusal = timeout, notify, ""
        self._breach: LeakBudgetExceeded | None = None
        self._host = Host(
            runs, seating, is_dry_run=is_dry_run, on_begin=lambda run: note_poor_match(runs, run, notify)
        )
        run = self._host.run
        self._published_before = run if run and run.is_published else None
        if runs.terms.match != "partner":  # Otherwise the partner may yet come with new rows.
            self._raise_failure()
        if runs.terms.match == "exact" and runs.stored.latest(runs.tag) is None:
            runs.history.require_passes_left(runs.spool.ids)

    def hold(
        self,
        address: str,
        tls: Tls | None,
        on_listen: Callable[[int], None] | None,
        on_step: Callable[[int, int], None] | None,
    ) -> dict[str, Any]:
        """Returns the run's result."""
        terms = self._runs.terms
        most_bytes = max(self._runs.head.cut.most_bytes(terms.batch_size), 2 * MOST_CHUNK_BYTES)
        listener = Listener(
            address, tls, self._seating.identify, partners=terms.partners, most_bytes=most_bytes
        )
        last_words = None
        try:
            if on_listen:
                on_listen(listener.port)
            self._answer_all(listener, on_step or (lambda *_: None))
        except ValueError:
            if not self._host.have_published:  # Such a partner must wait, or it would begin another run.
                last_words = Refusal(_OWN_ERROR)
            raise
        finally:
            listener.close(last_words)
        return self._result()

    def _answer_all(self, listener: Listener, on_step: Callable[[int, int], None]) -> None:
        host, heard_at, shown = self._host, time.monotonic(), None
        while not host.is_done and time.monotonic() - heard_at < self._patience():
            try:
                if (run := host.run) and not run.is_over and (run.next_step, run.steps) != shown:
                    on_step(*(shown := (run.next_step, run.steps)))
                    run.get_ready()
                if listener.answer_next(host.answer, _POLL_SECONDS):
                    heard_at, self._last_refusal = time.monotonic(), ""
            except LeakBudgetExceeded as breach:
                assert host.run is not None
                host.run.fail(str(breach))
                self._breach = breach
                listener.answer_held(host.answer)
            except RunFailed:
                listener.answer_held(host.answer)
            except Refusal as refusal:
                self._last_refusal = str(refusal)
                if isinstance(refusal, Disagreement) and not (host.run and host.run.is_open):
                    raise InputError(str(refusal)) from None  # Nobody can end a run that is being trained.

    def _patience(self) -> float:
        is_over = self._published_before and self._runs.terms.match != "partner" and not self._host.greeted
        return min(self._timeout, _LINGER_SECONDS) if is_over else self._timeout

    def _result(self) -> dict[str, Any]:
        run, is_log = self._host.run, self._runs.terms.match == "partner"
        if is_log and not self._host.dismissed and run and (run.failure or run.labels_differ):
            raise self._silence()  # A new day's log, whose partner never came.
        self._raise_failure()
        if self._is_dry_run and run and run.has_files and self._host.is_done:
            return run.counts
        if run is None or not run.is_published:
            raise self._silence()
        if run is self._published_before:
            changed = ", with other labels" if run.labels_differ else ""
            self._notify(
                f"Nothing was trained: this run had finished already{changed}. Give `warm_start` to train on."
            )
        return run.publish()

    def _raise_failure(self) -> None:
        if self._breach:
            raise self._breach
        if self._host.run and self._host.run.failure:
            raise InputError(
                f"The run failed, and no side published it. {self._host.run.failure} Later runs start from "
                "the last good one. To try the same rows again, give a new `run_name`."
            )

    def _silence(self) -> InputError:
        partners = self._runs.terms.partners
        who = "The passive party" if partners == 1 else f"At least one of the {partners} `partners`"
        causes = f" The last request was refused: {self._last_refusal}" if self._last_refusal else ""
        if strangers := self._seating.strangers:
            causes += (
                f" A certificate for {strangers!a:.300} was turned away; if it is a partner's, give `peer`."
            )
        return InputError(
            f"{who} sent nothing usable for {self._timeout:g} s. Check its output, its address and any "
            f"certificates, then run the same command to resume.{causes}"
        )
