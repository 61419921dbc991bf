"""The model under audit, and models like it, as functions from records to class probabilities."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._publish import versions
from tf_labelguard.attacks._learners import fit_linear, fit_network, fit_trees
from tf_labelguard.audits._records import Records, Vectoriser

Train = Callable[[Any, np.ndarray], Any]  # From records and their classes to anything that can be a target.
_RECIPES = {
    "trees": lambda x, y: fit_trees(x, y, seed=0, rounds=100),
    "network": lambda x, y: fit_network(x, y, seed=0),
    "linear": fit_linear,
}


def known_recipe(name: str) -> Train:
    """One of our own learners, on the attacker's encoding of the records."""
    fit = _RECIPES[_checks.choice("train", name, list(_RECIPES))]

    def train(x: Any, y: np.ndarray) -> Callable[[Any], np.ndarray]:
        vectorise = Vectoriser(records := Records.of(x))
        model = fit(vectorise(records), y)
        return lambda asked: model.predict_proba(vectorise(Records.of(asked)))

    return train


def _ask(specs: Mapping[str, Any], predict: Callable[[Any], Mapping[str, np.ndarray]], x: Any) -> np.ndarray:
    """The scores of an export or a server. Records go to its inputs by name, or all to its only input."""
    if not isinstance(x, Mapping) or not set(specs) <= set(x):
        if len(specs) > 1:
            raise InputError(f"The model takes the columns {sorted(specs)}. Give records that have them all.")
        x = dict.fromkeys(specs, np.stack(list(x.values()), 1) if isinstance(x, Mapping) else x)
    inputs = {}
    for name, spec in specs.items():
        try:
            inputs[name] = x[name].astype(spec.dtype.as_numpy_dtype).reshape(len(x[name]), *spec.shape[1:])
        except (ValueError, TypeError):
            raise InputError(
                f"The model's input {name} is {spec.dtype.name} of shape {spec.shape}, and the records do "
                "not fit it. Check which columns they have, and which of those are text."
            ) from None
    if len(outputs := predict(inputs)) != 1:
        raise InputError(f"The model has the outputs {sorted(outputs)}. Export one that gives only scores.")
    return next(iter(outputs.values()))


def _function(target: Any) -> Callable[[Any], Any]:
    if callable(function := getattr(target, "predict_proba", target)):
        return function
    from tf_labelguard.serving import Client
    from tf_labelguard.serving._loaded import Loaded

    if isinstance(target, str | os.PathLike):
        path = Path(target)
        if path.is_dir() and (found := versions(path)):
            path = found[max(found)]
        if not (path / "saved_model.pb").is_file():
            raise InputError(f"{target} holds no SavedModel. Name an export's folder.")
        target = Loaded(path)
    elif not isinstance(target, Client):
        raise InputError("The target must be a function, a classifier, a SavedModel's path or a Client.")
    return functools.partial(_ask, target.inputs(), target.predict)


def query(target: Any, records: Records) -> np.ndarray:
    """Class probabilities, shaped (records, classes). Scores outside 0 to 1 are taken as logits."""
    function, parts = _function(target), np.array_split(np.arange(len(records)), -(-len(records) // 1024))
    answers = [np.asarray(function(records.take(rows).for_target()), float) for rows in parts]
    if [answer.shape[:1] for answer in answers] != [rows.shape for rows in parts]:
        raise InputError("The target must give one row of scores for each record.")
    scores = np.concatenate(answers).reshape(len(records), -1)
    if not np.isfinite(scores).all():
        raise InputError("The target gave NaN or infinity. It must score every record of the right format.")
    logits = scores.min() < 0 or scores.max() > 1 + 1e-6
    if scores.shape[1] > 1:
        return np.asarray(special.softmax(scores, 1) if logits else scores)
    scores = special.expit(scores) if logits else scores
    return np.hstack([1 - scores, scores])
