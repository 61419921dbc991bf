"""Checks the arguments of `serve` and `connect`, and finds the half of the model that each was given."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras

from tf_labelguard import guards
from tf_labelguard._base import _checks, _compat
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._optimizers import fresh_copy
from tf_labelguard._base._tls import Tls
from tf_labelguard.evaluate._one_logit import require_one_logit
from tf_labelguard.parties import _protocol
from tf_labelguard.parties._cut import CutSpec
from tf_labelguard.parties._halves import HalfBuilder, OwnModel, TableHalf, in_structure
from tf_labelguard.parties._spool import Spool
from tf_labelguard.split._graph import names_of
from tf_labelguard.split._model import SplitModel
from tf_labelguard.tabular._table import listing

_DEFAULT_GUARD = "label-dp:1"
_MOST_TIMEOUT = 10**8


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def check_connection(
    address: str, tls: Tls | None, peer: str | None, plaintext: bool, match: str, timeout: float
) -> None:
    _checks.choice("match", match, _protocol.MATCHES)
    _checks.number("timeout", timeout, below=_MOST_TIMEOUT)
    if "/" in address or not address.rpartition(":")[2].isdecimal():
        raise InputError(f"The address must be host:port, such as 127.0.0.1:7000, but is {address!r}.")
    if (tls is not None) if plaintext else (tls is None or not (tls.ca and tls.certificate)):
        raise InputError(
            "Give tls=Tls(ca=, certificate=, key=) for mutual TLS, or plaintext=True alone on a trusted "
            "network."
        )
    if peer is not None and plaintext:
        raise InputError("`peer` names a certificate, and with `plaintext` there is none. Give only one.")


def as_names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def check_rows(spool: Spool) -> None:
    if len(spool.ids) < _protocol.LEAST_ROWS:
        raise InputError(f"Give at least {_protocol.LEAST_ROWS} rows. The data has {len(spool.ids)}.")


@contextlib.contextmanager
def same_model() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            "The stored weights are those of another model, optimizer, kind of guard or `shadow_inputs`. "
            f"Give the same as before, or leave out `warm_start`. ({error})"
        ) from error


def optimizer_for(model: Any, optimizer: Any) -> Any:
    """By default Adam, or one with the settings of a compiled `SplitModel`'s."""
    if optimizer is None and isinstance(model, SplitModel) and getattr(model, "optimizer", None):
        return fresh_copy(model.optimizer.head, follows_rate=False)
    return "adam" if optimizer is None else optimizer


def partner_blueprint(model: Any) -> HalfBuilder:
    if isinstance(model, TableHalf):
        return model
    if isinstance(model, SplitModel):
        inputs = {name: model.declared_inputs()[name] for name in model.partner_inputs}
        return OwnModel(model.partner, _named_cut(model.cut_specs), inputs)
    graph = _graph_of(model)
    if specs := getattr(model, "cut_specs", None):
        cut = _named_cut(specs)
    else:
        names = sorted(graph.output) if isinstance(graph.output, Mapping) else [""] * len(graph.outputs)
        cut = CutSpec.of(names, graph.outputs)
    return OwnModel(model, cut, dict(zip(names_of(graph.input), graph.inputs, strict=True)))


def head_blueprint(model: Any, cut_tensors: int | None, shadow_inputs: Sequence[str]) -> HalfBuilder:
    shadow_inputs = as_names(shadow_inputs)
    if isinstance(model, TableHalf):
        return model
    if isinstance(model, SplitModel):
        return _head_of(model)
    graph, specs = require_one_logit(_graph_of(model)), getattr(model, "cut_specs", {})
    if isinstance(graph.input, Mapping):
        raise InputError("A head alone must take a list: the cut's tensors, and then your own inputs.")
    count = _checks.count("cut_tensors", (len(specs) or 1) if cut_tensors is None else cut_tensors)
    if count > len(graph.inputs):
        raise InputError(f"cut_tensors is {count}, but the head has only {len(graph.inputs)} inputs.")
    own = {x.name: x for x in graph.inputs[count:]}
    if unknown := [name for name in shadow_inputs if name not in own]:
        raise InputError(
            f"`shadow_inputs` names {listing(unknown)}, but the head's own inputs are "
            f"{listing(own) or 'none'}."
        )
    cut = _named_cut(specs) if len(specs) == count else CutSpec.of([""] * count, graph.inputs[:count])
    return OwnModel(model, cut, own, shadow_inputs)


def choose_guard(model: Any, guard: Any, shadow_inputs: Sequence[str]) -> Any:
    """The `SplitModel` itself, which holds its guard, or else a `GuardSpec`."""
    if isinstance(model, SplitModel):
        if guard is not None or shadow_inputs:
            raise InputError(
                "A SplitModel has its guard already. Give guard and shadow_inputs to lg.protect."
            )
        return model
    if not isinstance(guard, str | guards.GuardSpec | None):
        raise InputError('guard must be a name such as "label-dp:1". Give a guard object to lg.SplitModel.')
    spec = guard if isinstance(guard, guards.GuardSpec) else guards.parse(guard or _DEFAULT_GUARD)
    if not spec.secret:
        raise InputError(f"{spec.name} is a yardstick whose noise is not secret. Choose another `guard`.")
    return spec


def check_terms(terms: Any, blueprint: HalfBuilder, notify: Callable[[str], None]) -> None:
    if terms.match == "partner" and (own := [*blueprint.required_columns, *filter(None, [terms.looks])]):
        raise InputError(
            f"With `match=partner`, the columns {listing(own)} would exist only for the rows that converted, "
            "and so be the label. Give the head no inputs of its own, or use `match=intersect`."
        )
    if terms.looks and (terms.needs_groups or not terms.has_proof):
        raise InputError("`looks` is for label DP, the guard with a proof for each row. Leave it out.")
    if terms.revision and (isinstance(terms.guard, SplitModel) or not terms.guard.takes("revision")):
        raise InputError("`revision` is for a guard with a proof. For a SplitModel, give it to lg.protect.")
    if terms.groups and not terms.needs_groups:
        raise InputError("`groups` are for pooled labels. Leave them out, or choose `guard=pooled`.")
    if blueprint.cut.most_bytes(terms.batch_size) > _protocol.MOST_BYTES:
        raise InputError(
            f"A batch of the cut would be over {_protocol.MOST_BYTES:,} bytes. Lower `batch_size`."
        )
    if terms.seed is not None or not terms.is_guarded:
        notify("With `seed` or `guard=none`, the partner can learn every label.")


def _graph_of(model: Any) -> keras.Model:
    if not isinstance(model, keras.Model) or (graph := _compat.graph_of(model)) is None:
        raise InputError(
            "model must be a SplitModel, or a half that starts with keras.Input, which names its columns. "
            "Call a subclassed half on such inputs, and wrap it in keras.Model."
        )
    return graph


def _named_cut(specs: Mapping[str, Any]) -> CutSpec:
    """A `SplitModel` of two plain halves makes up the names "cut" and "cut_0", which bind nobody."""
    return CutSpec.of(
        ("" if re.fullmatch(r"cut(_[0-9]+)?", name) else name for name in specs), specs.values()
    )


def _head_of(model: SplitModel) -> OwnModel:
    declared, side = model.declared_inputs(), model.label_side()
    theirs = {name: declared[name] for name in model.partner_inputs}
    own = {name: declared[name] for name in model.own_inputs}
    structure = model.partner(in_structure(model.partner, list(theirs), theirs))
    if side.graph is not None:
        require_one_logit(side.graph)

    def arrange(cut: Sequence[Any], features: Sequence[Any]) -> Any:
        return side.argument(
            keras.tree.pack_sequence_as(structure, cut), dict(zip(own, features, strict=True))
        )

    shadow, count = model.guard.shareable_head, len(model.cut_specs)
    seen = [x.name for x in getattr(shadow, "inputs", [])[count:]]
    by_tensor = {x.name: name for name, x in own.items()}
    in_shadow = [by_tensor.get(name, name) for name in seen]
    return OwnModel(model.head, _named_cut(model.cut_specs), own, in_shadow, arrange, structure)
