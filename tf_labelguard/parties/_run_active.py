"""The active side of a run over the network."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._tls import Tls
from tf_labelguard.parties import _protocol, _setup
from tf_labelguard.parties._active_runs import ActiveRun, ActiveRuns
from tf_labelguard.parties._data import Columns, Files, as_source, spooled
from tf_labelguard.parties._halves import TableHalf
from tf_labelguard.parties._host import Host
from tf_labelguard.parties._label_checks import check_labels, warn_of_giveaways
from tf_labelguard.parties._learner import Terms
from tf_labelguard.parties._listener import Listener
from tf_labelguard.parties._matching import MOST_MESSAGE_BYTES
from tf_labelguard.parties._migration import migrate_active
from tf_labelguard.parties._peer import Peer
from tf_labelguard.parties._result import FORMAT
from tf_labelguard.parties._runs import open_runs

_LINGER_SECONDS = 10  # After a restart of a finished run, for a partner who missed the last receipt.
_POLL_SECONDS = 0.1


def serve(
    model: Any,
    data: Any,
    *,
    ids: str,
    address: str,
    label: str | None = None,
    positive: str | None = None,
    out: str | os.PathLike[str] = "labelguard-active",
    tls: Tls | None = None,
    peer: str | None = None,
    plaintext: bool = False,
    guard: Any = None,
    shadow_inputs: Sequence[str] = (),
    cut_tensors: int | None = None,
    looks: str | None = None,
    revision: int = 0,
    groups: Sequence[str] = (),
    match: str = "exact",
    warm_start: bool = False,
    run_name: str = "",
    epochs: int = 6,
    batch_size: int = 1024,
    optimizer: Any = None,
    checkpoint_every: int = 100,
    timeout: float = 300.0,
    seed: int | None = None,
    on_listen: Callable[[int], None] | None = None,
    on_step: Callable[[int, int], None] | None = None,
    on_notice: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Holds the labels, trains the head against a partner who calls `connect`, and exports it under `out`.

    Each step is answered once. After any failure, call it again with the same arguments to resume.

    Args:
        model: A `SplitModel`, or only its head, which gives one logit. It is trained in place. Build it in a
            `tf.distribute` strategy's scope to spread each batch over the replicas.
        data: A file, folder or glob of CSV or Parquet. Or batches, such as a `tf.data.Dataset`, each a dict
            of arrays or (that dict, labels). Or one such batch. It is read once, in any order, and each of
            the model's inputs gets the column of its name.
        ids: The column that names each example.
        address: "host:port" to listen on. With port 0, `on_listen` gets a free one.
        label, positive: The label's column and, for files, which values are positive.
        out: The folder for the key, the account, the state and the exports. Use the same one every day.
        tls: This party's certificate and key, and who signed the partner's.
        plaintext: True connects without TLS, which is only for a trusted network.
        peer: A name in the partner's certificate. By default the first caller who fits the run is
            recorded in `out`, and no other is let in.
        guard: For a head alone, a name as on the command line: "label-dp:1" by default.
        shadow_inputs: For a head alone, those of its own inputs that may shape the gradient under label DP.
        cut_tensors: For a head that you built alone, how many of its first inputs are the cut: 1 by default.
        looks: A column that says how often each row's label was looked at before, for late conversions.
        revision: For a head alone, another number randomises or pools every label anew, and spends the budget
            again. Raise it after a run on wrong labels, or to train on another label with the same IDs.
        groups: Under pooled labels, the columns that the partner must name. By default any will do.
        match: Which rows are trained on. "exact": both sides hold the same IDs. "intersect": the common
            ones, found by private set intersection. "partner": all the partner's, and `data` is a log of
            conversions.
        warm_start: Train on from the last finished run in `out`.
        run_name: Another name begins another run on the same data, with the same key.
        epochs, batch_size: Of the run, on both sides.
        optimizer: By default Adam, or a compiled `SplitModel`'s.
        checkpoint_every: Steps between checkpoints, on both sides.
        timeout: The most seconds to wait for the other side.
        seed: For tests only: it makes the guard's noise predictable.
        on_listen: Gets the port, once the partner can connect.
        on_step: Gets the steps that are done, and the steps in all.
        on_notice: Gets each warning. By default they go to `warnings.warn`.

    Returns:
        The result, as `labelguard party --json` writes it. `privacy` is the privacy statement.

    Example:
        import queue
        from concurrent.futures import ThreadPoolExecutor

        ids, x = np.arange(200), np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
        head = keras.Sequential([keras.Input([8]), keras.layers.Dense(1)])
        partner = keras.Sequential([keras.Input([4], name="x"), keras.layers.Dense(8)])

        # Each company runs one of these two calls, with tls= in place of plaintext=.
        ports, both = queue.Queue(), {"ids": "id", "plaintext": True}
        with ThreadPoolExecutor() as pool:
            ours = {"label": "y", "epochs": 1, "address": "127.0.0.1:0", "on_listen": ports.put}
            served = pool.submit(lg.parties.serve, head, {"id": ids, "y": x[:, 0] > 0}, **ours, **both)
            address = f"127.0.0.1:{ports.get(timeout=200)}"
            lg.parties.connect(partner, {"id": ids, "x": x}, address=address, **both)
        assert served.result()["privacy"]["epsilon"] == 1
    """
    _checks.not_keras_2(model=model, guard=guard, optimizer=optimizer)
    _setup.check_connection(address, tls, peer, plaintext, match, timeout)
    source, notify = as_source(data), on_notice or _setup.warn
    blueprint = _setup.head_blueprint(model, cut_tensors, shadow_inputs)
    terms = Terms(
        guard=_setup.choose_guard(model, guard, shadow_inputs),
        optimizer=_setup.optimizer_for(model, optimizer),
        epochs=_checks.count("epochs", epochs),
        batch_size=_checks.count("batch_size", batch_size),
        checkpoint_every=_checks.count("checkpoint_every", checkpoint_every),
        seed=None if seed is None else _checks.count("seed", seed, least=0),
        match=match,
        warm_start=bool(warm_start),
        run_name=str(run_name),
        looks=looks,
        revision=_checks.count("revision", revision, least=0),
        groups=_setup.as_names(groups),
        source=Path(source.path).name if isinstance(source, Files) else "",
    )
    _setup.check_terms(terms, blueprint, notify)
    more = [*blueprint.required_columns, *filter(None, [looks])]
    columns = Columns(ids, blueprint.inputs, label, positive, True, match == "partner", more)
    with open_runs(Path(out)) as stored, spooled(source, columns, stored.folder, notify) as spool:
        check_labels(spool, match, notify)
        runs = ActiveRuns(stored, spool, blueprint, terms, notify)
        warn_of_giveaways(spool, spool.feature_names, notify)
        if isinstance(source, Files) and isinstance(blueprint, TableHalf):
            migrate_active(runs, blueprint, source, ids)
        host, known_peer = Host(runs), Peer(peer, stored.folder, notify) if tls else None
        most_bytes = max(blueprint.cut.most_bytes(batch_size), 2 * MOST_MESSAGE_BYTES)
        with contextlib.closing(Listener(address, tls, known_peer, most_bytes)) as listener:
            if on_listen:
                on_listen(listener.port)
            run = _Conversation(listener, host, runs, known_peer, timeout).hold(on_step or (lambda *_: None))
        return {"format": FORMAT, **run.publish(Path(out))}


class _Conversation:
    def __init__(
        self, listener: Listener, host: Host, runs: ActiveRuns, peer: Peer | None, timeout: float
    ) -> None:
        self._listener, self._host, self._runs, self._peer = listener, host, runs, peer
        self._timeout, self._disagreement, self._last_refusal = timeout, "", ""

    def hold(self, on_step: Callable[[int, int], None]) -> ActiveRun:
        """Until a run is finished, or no request has been accepted for too long."""
        host, answers, heard_at, shown = self._host, self._host.answers, time.monotonic(), None
        finished_before = host.run if host.run and host.run.is_finished else None
        while not host.is_confirmed and time.monotonic() - heard_at < self._patience():
            if host.run and (progress := (host.run.next_step, host.run.steps)) != shown:
                on_step(*(shown := progress))
                host.run.get_ready()
            outcome = self._listener.answer_next(answers, _POLL_SECONDS)
            if outcome is not False:
                self._last_refusal = "" if outcome is True else str(outcome)
            if outcome is True:
                heard_at = time.monotonic()
            elif isinstance(outcome, _protocol.Disagreement):
                self._disagree(str(outcome))
        if host.run is None or not host.run.is_finished:
            raise self._silence()
        if host.run is finished_before:
            if self._runs.terms.match == "partner" and host.run.labels_differ and not host.is_confirmed:
                raise self._silence()  # A new day's log, whose partner never came.
            changed = ", with other labels" if host.run.labels_differ else ""
            self._runs.notify(
                f"Nothing was trained: this run had finished already{changed}. Give `warm_start` to train on."
            )
        return host.run

    def _patience(self) -> float:
        """With matching, a finished run's partner may yet come with new rows."""
        host = self._host
        is_over = (
            host.run and host.run.is_finished and self._runs.terms.match == "exact" and not host.is_greeted
        )
        return min(self._timeout, _LINGER_SECONDS) if is_over else self._timeout

    def _disagree(self, message: str) -> None:
        """Only the known peer can end the wait, and nobody can end a run that is being trained."""
        is_training = self._host.run is not None and self._host.run.is_open
        if not is_training and (self._peer is None or self._peer.is_known):
            raise InputError(message)
        if message != self._disagreement:
            self._runs.notify(f"A caller was refused, and this side waits on. {message}")
        self._disagreement = message

    def _silence(self) -> InputError:
        causes = f" {self._disagreement}" if self._disagreement else ""
        if self._last_refusal and self._last_refusal != self._disagreement:
            causes += f" Its last request was refused: {self._last_refusal}"
        if strangers := self._listener.strangers:
            causes += (
                f" A certificate for {strangers!a:.300} was turned away; if it is the partner's, give `peer`."
            )
        return InputError(
            f"The passive party sent nothing usable for {self._timeout:g} s. Check its address and any "
            f"certificates, then run the same command to resume.{causes}"
        )
