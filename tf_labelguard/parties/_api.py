"""The calls that train a split model over the network, one for each side, and the one that scores with it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

import numpy as np

from tf_labelguard import serving
from tf_labelguard.parties.runs._history import History
from tf_labelguard.parties.runs._host import Host
from tf_labelguard.parties.runs._label_checks import check_own_rows
from tf_labelguard.parties.runs._passive import PassiveRun, PassiveSide
from tf_labelguard.parties.runs._side import open_out
from tf_labelguard.parties.runs._terms import ActiveTerms, Terms
from tf_labelguard.parties.wire._caller import Caller

_FORMAT = 2
_Fields = ParamSpec("_Fields")
_Result = dict[str, Any]


def _takes_fields_of(terms: Callable[_Fields, Terms]) -> Callable[..., Callable[_Fields, _Result]]:
    """Lets a function of one dataclass be called with its fields, so that each option is listed once."""

    def decorate(function: Callable[[Terms], _Result]) -> Callable[_Fields, _Result]:
        # For help() and the reference, which look through the wrapper.
        vars(function)["__signature__"] = inspect.signature(terms).replace(return_annotation=_Result)

        @functools.wraps(function)
        def call(*arguments: _Fields.args, **keywords: _Fields.kwargs) -> _Result:
            return function(terms(*arguments, **keywords))

        return call

    return decorate


@_takes_fields_of(ActiveTerms)
def serve(terms: ActiveTerms) -> _Result:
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

    with open_out(terms) as (runs, spool):
        history = History(terms, runs, spool)
        if terms.match != "partner":
            check_own_rows(history)
        upgrade_active(history)
        history.require_account()
        return {"format": _FORMAT, **Host(history).listen()}


@_takes_fields_of(Terms)
def connect(terms: Terms) -> _Result:
    """Trains the partner's half against an active party that calls `serve`, and exports it under `out`.

    After any failure, call it again with the same arguments to resume. The example of `serve` runs both
    sides.

    Args:
        model: A `SplitModel`, or only its partner's half, which is trained in place; or a `TableModel`.
            One of several partners names its tensors: by `lg.protect(model, cut=...)`, or by a dict of them.
        data: As for `serve`, without labels.
        ids: The column that names each example.
        address: The active party's "host:port".
        peer: The name that the active party's certificate must have. By default the host in `address`.
        groups: Under pooled labels, the columns to count by. The active party gets keyed hashes of them.
        out, tls, plaintext, match, warm_start, optimizer, timeout, on_step, on_notice: As for `serve`.

    Returns:
        The result: `run`, `rows`, `rows_matched`, `steps`, and the path of the `export`.
    """
    from tf_labelguard.migrations._parties import upgrade_passive

    caller = Caller(terms.address, terms.tls, terms.timeout, terms.peer)
    with contextlib.closing(caller), open_out(terms) as (runs, spool):
        side = PassiveSide(terms, runs, spool, caller)
        plan, store = side.join()
        upgrade_passive(side, plan)
        return {"format": _FORMAT, **PassiveRun(side, plan, store).finish()}


def score(
    partner: serving.Client | Sequence[serving.Client], head: serving.Client, columns: Mapping[str, Any]
) -> np.ndarray:
    """The probability for each row, from the newest run that every half still serves.

    Args:
        partner, head: Clients of the exports, with a list for several partners. The head's scores come
            from true labels, so a caller who is a partner must use the shareable head.
        columns: Arrays by name. Each half is sent only the columns that it takes.

    Example:
        # `connect` and `serve` export the halves. These two stand in for them.
        x, cut = keras.Input([4], name="x"), keras.Input([8], name="partner_embedding")
        partner = keras.Model(x, {"partner_embedding": keras.layers.Dense(8)(x)})
        head = keras.Model(cut, {"probability": keras.layers.Dense(1, "sigmoid")(cut)})
        lg.serving.export(partner, "partner", np.ones((1, 4)), run="monday")
        lg.serving.export(head, "head", np.ones((1, 8)), run="monday")

        with (
            lg.serving.Server("partner", port=0, rest_port=0) as theirs,
            lg.serving.Server("head", port=0, rest_port=0) as ours,
            lg.serving.Client(f"127.0.0.1:{theirs.port}", "partner") as partner_client,
            lg.serving.Client(f"127.0.0.1:{ours.port}", "head") as head_client,
        ):
            print(lg.parties.score(partner_client, head_client, {"x": np.ones((3, 4))}))
    """
    return serving.predict_halves(partner, head, columns)["probability"].reshape(-1)
