"""`serve`: the active side of a run over the network."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras

from tf_labelguard import guards
from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._tls import Tls
from tf_labelguard.evaluate import TableModel
from tf_labelguard.monitor import LeakageMonitor
from tf_labelguard.parties import _arguments
from tf_labelguard.parties._conversation import Conversation
from tf_labelguard.parties.matching._seats import Peers, Seating
from tf_labelguard.parties.rows._reading import Columns, as_source, spooled
from tf_labelguard.parties.runs import _label_checks
from tf_labelguard.parties.runs._active import ActiveRuns
from tf_labelguard.parties.runs._folder import open_runs
from tf_labelguard.parties.runs._halves import HalfSpec, head_spec
from tf_labelguard.parties.runs._result import FORMAT
from tf_labelguard.parties.runs._terms import Terms
from tf_labelguard.split import SplitModel
from tf_labelguard.tabular._table import listing

_DEFAULT_GUARD = "label-dp:1"


def serve(
    model: keras.Model | TableModel,
    data: Any,
    *,
    ids: str,
    address: str,
    label: str | None = None,
    positive: str | None = None,
    out: str | os.PathLike[str] = "labelguard-active",
    tls: Tls | None = None,
    peer: Peers | None = None,
    plaintext: bool = False,
    partners: int = 1,
    match: str = "exact",
    dry_run: bool = False,
    guard: str | guards.GuardSpec | None = None,
    max_epsilon: float | None = None,
    revision: int | None = None,
    users: str | None = None,
    rows_per_user: int = 1,
    passes: int | None = None,
    looks: str | None = None,
    groups: Sequence[str] = (),
    shadow_inputs: Sequence[str] = (),
    cut_tensors: int | None = None,
    public: Sequence[str] = (),
    weight: str | None = None,
    sample_weights: str | None = None,
    warm_start: bool = False,
    run_name: str = "",
    epochs: int = 6,
    patience: int | None = None,
    batch_size: int = 1024,
    optimizer: keras.optimizers.Optimizer | str | None = None,
    monitor: LeakageMonitor | None = None,
    checkpoint_every: int = 100,
    timeout: float = 300.0,
    seed: int | None = None,
    on_listen: Callable[[int], None] | None = None,
    on_step: Callable[[int, int], None] | None = None,
    on_notice: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Holds the labels, trains the head against partners who call `connect`, and exports it under `out`.

    Each step is answered once. After any failure, call it again with the same arguments to resume.

    Args:
        model: A `SplitModel`, or only its head, each of whose outputs is one logit; or a `TableModel`. It is
            trained in place. Build it in a `tf.distribute` strategy's scope to use several replicas.
        data: A file, folder or glob of CSV or Parquet, or `Files`. Or batches, such as a `tf.data.Dataset`,
            each a dict of arrays or (that dict, labels). Or one such batch. It is read once, in any order,
            and each of the model's inputs gets the column of its name.
        ids: The column that names each example.
        address: "host:port" to listen on. With port 0, `on_listen` gets a free one.
        label, positive: The label's column and, for files, which values are positive. It is for the only
            output that is not public, or for the one of its name. Other outputs get their names' columns.
        out: The folder for the key, the account, the state and the exports. Use the same one every day.
        tls: This party's certificate and key, and who signed the partners'.
        peer: With `tls`, a name in the partner's certificate. For several partners, a dict from each name to
            the tensors that it sends, or a list if each sends one, in the cut's order.
        plaintext: True connects without TLS, which is only for a trusted network.
        partners: How many parties send tensors of the cut.
        match: Which rows are trained on. "exact": all sides hold the same IDs. "intersect": the common
            ones, found by private set intersection. "partner": all the partner's, and `data` is a log of
            conversions.
        dry_run: Match, return `rows`, `rows_matched` and `positives`, and train nothing.
        guard: A name as on the command line: "label-dp:1" by default. A `SplitModel` brings its own, and
            with it `max_epsilon`, `revision`, `rows_per_user`, `passes`, `shadow_inputs` and `public`.
        max_epsilon: The most that the account may reach. By default the epsilon of the guard's name.
        revision: Another number randomises or pools every label anew, and spends the budget again. Later
            runs in `out` keep it.
        users, rows_per_user: The column that names each row's user, so that the guarantee is for users; and
            under label DP, how many of a user's examples are reported.
        passes: Under sumKL, how often a row is sent in all the runs of `out`. By default `epochs`.
        looks: A column that says how often each row's label was looked at before, for late conversions.
        groups: Under pooled labels, the columns that the partners must name. By default any will do.
        shadow_inputs: Those of the head's own inputs that may shape the gradient under a guard with a proof.
        cut_tensors: For a head that you built alone, how many of its first inputs are the cut. By default
            one for each partner.
        public: The outputs whose labels the partners have.
        weight, sample_weights: The column of each row's weight, and whether it is "public" or "private".
        warm_start: Train on from the last published run in `out`.
        run_name: Another name begins another run on the same data, with the same key.
        epochs, batch_size: Of the run, on all sides.
        patience: Hold out a tenth of the rows, and stop after this many epochs that did not lower their
            loss. Under a guard with a proof that is the private loss.
        optimizer: By default Adam, or a compiled `SplitModel`'s, or a `TableModel`'s.
        monitor: For its sinks and budget. If it stops the run, no side publishes.
        checkpoint_every: Steps between checkpoints, on all sides.
        timeout: The most seconds to wait for the other sides.
        seed: Fixes the order of the batches, and a `TableModel`'s first weights. It enters no noise.
        on_listen: Gets the port, once the partners can connect.
        on_step: Gets the steps that are done, and the steps in all.
        on_notice: Gets each warning. By default they go to `warnings.warn`.

    Returns:
        The result, as `labelguard party` writes it in JSON. `privacy` is the privacy statement.

    Example:
        import queue
        from concurrent.futures import ThreadPoolExecutor

        ids = np.array([f"order-{number}" for number in range(200)])
        x = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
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
    from tf_labelguard.migrations._parties import upgrade_active

    _checks.not_keras_2(model=model, guard=guard, optimizer=optimizer, monitor=monitor)
    _arguments.check_connection(address, tls, peer, plaintext, match, timeout)
    if tls and not peer:
        raise InputError("An authority may have signed many certificates. Name the partner's with `peer`.")
    if isinstance(model, SplitModel) and (guard is not None or shadow_inputs or public):
        raise InputError(
            "A SplitModel has its guard already. Give guard, shadow_inputs and public to lg.protect."
        )
    head = head_spec(
        model,
        partners=_checks.count("partners", partners),
        cut_tensors=cut_tensors,
        shadow_inputs=_arguments.as_names(shadow_inputs),
        public=_arguments.as_names(public),
    )
    terms = Terms(
        guard=model if isinstance(model, SplitModel) else _named_guard(guard),
        max_epsilon=None if max_epsilon is None else _checks.number("max_epsilon", max_epsilon),
        revision=_optional_count("revision", revision, least=0),
        rows_per_user=None if _checks.count("rows_per_user", rows_per_user) == 1 else rows_per_user,
        passes=_optional_count("passes", passes),
        users=users,
        looks=looks,
        groups=_arguments.as_names(groups),
        label_output=_label_output(head, label),
        weight=weight,
        sample_weights=sample_weights
        and _checks.choice("sample_weights", sample_weights, ("public", "private")),
        partners=partners,
        match=match,
        warm_start=bool(warm_start),
        run_name=str(run_name),
        epochs=_checks.count("epochs", epochs),
        patience=_optional_count("patience", patience),
        batch_size=_checks.count("batch_size", batch_size),
        checkpoint_every=_checks.count("checkpoint_every", checkpoint_every),
        optimizer=_arguments.optimizer_for(model, optimizer),
        monitor=monitor,
        seed=_optional_count("seed", seed, least=0),
    )
    terms.check(head)
    seating, source = Seating(head.cut, partners, peer), as_source(data)
    notify = on_notice or functools.partial(warnings.warn, stacklevel=2)
    with open_runs(Path(out)) as stored:
        columns = Columns(
            ids=ids,
            inputs=head.inputs,
            is_labelled=True,
            label=label,
            positive=positive,
            other_labels=[name for place, name in enumerate(head.outputs) if place != terms.label_output],
            weight=weight,
            users=users,
            is_conversion_log=match == "partner",
            more={"shadow_inputs": head.shadow_columns, "looks": [looks] if looks else []},
            categorical=_arguments.text_columns(stored, warm_start) if match != "partner" else [],
        )
        with spooled(source, columns, stored.folder) as spool:
            runs = ActiveRuns(stored, spool, head, terms)
            if match != "partner":  # Any log will do, or not listening would tell the partner of it.
                _arguments.require_enough_rows(spool)
                head.require_usable(spool)
                _label_checks.check_own_rows(runs, notify)
            upgrade_active(runs, source, ids)
            runs.history.require_account()
            conversation = Conversation(runs, seating, is_dry_run=dry_run, timeout=timeout, notify=notify)
            return {"format": FORMAT, **conversation.hold(address, tls, on_listen, on_step)}


def _optional_count(name: str, value: int | None, *, least: int = 1) -> int | None:
    return None if value is None else _checks.count(name, value, least=least)


def _named_guard(guard: str | guards.GuardSpec | None) -> guards.GuardSpec:
    if not isinstance(guard, str | guards.GuardSpec | None):
        raise InputError('guard must be a name such as "label-dp:1". Give a guard object to lg.SplitModel.')
    spec = guard if isinstance(guard, guards.GuardSpec) else guards.parse(guard or _DEFAULT_GUARD)
    if not spec.secret:
        raise InputError(f"{spec.name} is a yardstick whose noise is not secret. Choose another `guard`.")
    return spec


def _label_output(head: HalfSpec, label: str | None) -> int:
    guarded = [name for name in head.outputs if name not in head.public]
    if len(guarded) > 1 and label not in guarded:
        raise InputError(
            f"The outputs {listing(guarded)} are all guarded, so each gets the column of its name. Give one "
            "of them as `label`, or name those that the partner has in `public`."
        )
    return list(head.outputs).index(label if label in guarded else guarded[0])
