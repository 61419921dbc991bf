"""Converts guards, models and `ActiveParty` states whose weights held a total, and not an account's mark."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tf_labelguard._base import _compat
from tf_labelguard._base._compat import fresh_copy
from tf_labelguard._base._errors import InputError
from tf_labelguard.guards._keyed_guard import KeyedGuard, MarkWeight
from tf_labelguard.guards._label_dp import LabelDP
from tf_labelguard.migrations._account import FIRST_RELEASE
from tf_labelguard.privacy._account import Mark
from tf_labelguard.privacy._opening import PathLike
from tf_labelguard.split import ActiveParty, SplitModel, protect
from tf_labelguard.split._graph import Call, Graph, replay

_LEAST_LINEAGE = 2**8  # The first release kept a small counter where the second kept a random number.


def guard_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in ("ledger_ids", "first_label_stands")}


def load_old_mark(weight: MarkWeight, values: Sequence[np.ndarray], is_first_release: bool = False) -> None:
    """`values` are label DP's total, state and table of first labels, or pooled labels' total and key."""
    total = float(values[0])
    if len(values) == 2:
        number = int(values[1])  # A key's fingerprint, or a longer random number if there was no key.
        key, lineage = (number, 0) if number <= 2**56 else (0, number)
        weight.write(Mark(key, 0, lineage, sum_kl=total) if total else Mark())
        return
    setting, _, lineage, key, _ = values[1].tolist()
    if values[2][:-1].any():
        weight.first_labels, is_first_release = np.array(values[2]), True
    if key and (is_first_release or 0 < lineage < _LEAST_LINEAGE):
        weight.write(Mark(key, FIRST_RELEASE, setting, total))
    else:
        weight.write(Mark(key, 0, 0 if key else lineage, total) if total else Mark())


def party_values(
    party: ActiveParty, weights: Sequence[keras.Variable], values: list[np.ndarray], version: int
) -> list[np.ndarray]:
    """The values of an `ActiveParty`'s state of format 1 or 2, in today's order."""
    if isinstance(guard := party.guard, KeyedGuard):
        kinds = [(value.dtype.name, value.ndim) for value in values]
        table_or_key = [("int64", 1), ("int64", 2)] if isinstance(guard, LabelDP) else [("int64", 0)]
        old = [("float64", 0), *table_or_key]
        start = next((at for at in range(len(values)) if kinds[at : at + len(old)] == old), None)
        if start is None:
            return values  # It is another model's, as its shapes will show.
        load_old_mark(guard.accountant, values[start : start + len(old)], version == 1)
        values = [*values[:start], *values[start + len(old) :]]
        place = [each is guard.accountant.mark for each in weights].index(True)
        values.insert(place, guard.accountant.read().as_array())
    if version == 1 and (shadow := party.shareable_head) is not None:
        values = [*values[: len(weights)], *_split_joint_optimizer(party, shadow, values[len(weights) :])]
    return values


def _split_joint_optimizer(
    party: ActiveParty, shadow: keras.Layer, values: list[np.ndarray]
) -> list[np.ndarray]:
    """The head and the shadow had one. All three are built again, to see by name which value is whose."""

    def names(variables: Sequence[keras.Variable], *, follows_rate: bool) -> list[tuple[str, int]]:
        (copy := fresh_copy(party.optimizer, follows_rate=follows_rate)).build(list(variables))
        found = [variable.name for variable in copy.variables]
        return [(name, found[:index].count(name)) for index, name in enumerate(found)]

    # An optimizer names its slots after their variables, and the two heads' have the same names.
    of_head, of_shadow = (
        [
            keras.Variable(v.numpy(), name=f"{side}{index}_{v.name}")
            for index, v in enumerate(layer.trainable_variables)
        ]
        for side, layer in (("head", party.head), ("shadow", shadow))
    )
    joint = names([*of_head, *of_shadow], follows_rate=False)
    if len(joint) != len(values):
        return []
    by_name = dict(zip(joint, values, strict=True))
    return [
        by_name[name] for name in (*names(of_head, follows_rate=False), *names(of_shadow, follows_rate=True))
    ]


def to_protected(
    model: keras.Model, *, ids: str | None = None, key_file: PathLike | None = None, **options: Any
) -> SplitModel:
    """Turns a stored model that can no longer train into a protected one, on the same layers.

    It keeps the guard's settings, shadow and key, and all that it has spent. Compile the result.

    Args:
        model: A Functional model with a `LabelDP` layer in it, or a `SplitModel` that had no IDs or no key.
        ids: The entry of the features that names each example. By default, the input that the layer read.
        key_file: By default the guard's own. One that had none needs it, and a `max_epsilon` that allows for
            what it has spent.
        **options: As for `lg.protect`, such as `max_epsilon`, `account_dir` or `shadow_inputs`.
    """
    if isinstance(model, SplitModel) and isinstance(old := model.guard, KeyedGuard):
        guard, settings = _guard_like(old, key_file, options), dict(model._settings)
        settings |= {"ids": ids or settings["ids"], **options}
        new = SplitModel(model.partner, model.head, guard=guard, **settings)
        new.build_from_config(model.get_build_config())
    else:
        graph, call = _graph_and_guard_call(model)
        old, ((argument, *_), keywords) = call.operation, call.arguments
        ids = ids or next((name for name, x in graph.inputs.items() if x is keywords.get("ids")), None)
        served = dict(zip(map(id, call.outputs), keras.tree.flatten(old.head(argument)), strict=True))
        plain = keras.Model(graph.model.input, replay(graph.calls, served, graph.model.output))
        options.setdefault("partner_pretrained", old.enabled)  # Its optimizer ran under this same proof.
        new = protect(
            plain, cut=call.inputs[0], guard=_guard_like(old, key_file, options), ids=ids, **options
        )
    _copy_shadow(old.shadow, new.guard.shadow)
    new.guard.accountant.write(old.accountant.read())
    new.guard.accountant.first_labels = old.accountant.first_labels
    new.guard.restore_running_state({})  # It opens the account, which takes over what the weights hold.
    return new


def _graph_and_guard_call(model: keras.Model) -> tuple[Graph, Call]:
    graph = None if (functional := _compat.graph_of(model)) is None else Graph.of(functional)
    calls = [call for call in (graph.calls if graph else ()) if isinstance(call.operation, LabelDP)]
    if graph is None or len(calls) != 1:
        raise InputError(
            "to_protected takes a Functional model that calls one LabelDP layer itself. Otherwise use "
            "lg.SplitModel(partner, layer.head, guard=layer, ids=..., partner_pretrained=True), which "
            "keeps the key and the account."
        )
    return graph, calls[0]


def _guard_like(old: KeyedGuard, key_file: PathLike | None, options: dict[str, Any]) -> KeyedGuard:
    """Takes the guard's own settings out of `options`."""
    config = {name: value for name, value in old.get_config().items() if name not in ("head", "shadow")}
    config |= {name: options.pop(name) for name in [*options] if name in config}
    return type(old).from_config({**config, "key_file": key_file or old.key_file})


def _copy_shadow(old: keras.layers.Layer, new: keras.layers.Layer) -> None:
    """Into the part of the new shadow that is the copy of the same head."""
    shapes = [weight.shape for weight in old.weights]
    for layer in reversed(_compat.all_layers(new)):
        if [weight.shape for weight in layer.weights] == shapes:
            layer.set_weights(old.get_weights())
            return
