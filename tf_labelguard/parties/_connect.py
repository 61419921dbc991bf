"""`connect`: a partner's side of a run over the network."""

import contextlib
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._tls import Tls
from tf_labelguard.evaluate import TableModel
from tf_labelguard.parties import _arguments
from tf_labelguard.parties.rows._reading import Columns, as_source, spooled
from tf_labelguard.parties.runs._folder import open_runs
from tf_labelguard.parties.runs._halves import partner_spec
from tf_labelguard.parties.runs._passive import PassiveRun, PassiveSide
from tf_labelguard.parties.runs._result import FORMAT
from tf_labelguard.parties.wire._caller import Caller


def connect(
    model: keras.Model | TableModel,
    data: Any,
    *,
    ids: str,
    address: str,
    out: str | os.PathLike[str] = "labelguard-passive",
    tls: Tls | None = None,
    peer: str | None = None,
    plaintext: bool = False,
    match: str = "exact",
    warm_start: bool = False,
    groups: Sequence[str] = (),
    optimizer: keras.optimizers.Optimizer | str | None = None,
    timeout: float = 300.0,
    on_step: Callable[[int, int], None] | None = None,
    on_notice: Callable[[str], None] | None = None,
) -> dict[str, Any]:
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

    _checks.not_keras_2(model=model, optimizer=optimizer)
    _arguments.check_connection(address, tls, peer, plaintext, match, timeout)
    spec, source, groups = partner_spec(model), as_source(data), _arguments.as_names(groups)
    with contextlib.ExitStack() as stack:
        runs = stack.enter_context(open_runs(Path(out)))
        columns = Columns(
            ids=ids,
            inputs=spec.inputs,
            more={"groups": groups},
            categorical=_arguments.text_columns(runs, warm_start),
        )
        spool = stack.enter_context(spooled(source, columns, runs.folder))
        _arguments.require_enough_rows(spool)
        if not spool.feature_names:
            raise InputError("The data has no column but the ID. Give the passive party a feature.")
        spec.require_usable(spool)
        caller = stack.enter_context(contextlib.closing(Caller(address, tls, timeout, peer)))
        side = PassiveSide(caller, runs, spool, spec, match=match, warm_start=warm_start, groups=groups)
        plan, store = side.join()
        upgrade_passive(side, plan, source, ids)
        if plan.finished:
            (on_notice or warnings.warn)("Nothing is trained: this run had finished already.")
        run = PassiveRun(side, plan, store, _arguments.optimizer_for(model, optimizer))
        return {"format": FORMAT, **run.finish(on_step or (lambda *_: None))}
