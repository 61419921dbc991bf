"""What a membership audit is given: records, and models as functions from them to class probabilities."""

import functools
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._publish import versions
from tf_labelguard.attacks._auc import auc, chance_deviation
from tf_labelguard.attacks._learners import fit_linear, fit_network, fit_trees

_SIGMAS = 4.9  # A false alarm under one in a million.
Train = Callable[[Any, np.ndarray], Any]  # From records and their classes to anything that can be a target.
_RECIPES = {
    "trees": lambda x, y: fit_trees(x, y, seed=0, rounds=100),
    "network": lambda x, y: fit_network(x, y, seed=0),
    "linear": fit_linear,
}


@dataclass(frozen=True)
class Records:
    columns: dict[Any, np.ndarray]
    shape: tuple[int, ...] | None  # Of one record, if the target takes one array and not a dict.

    @classmethod
    def of(cls, x: Any) -> "Records":
        if isinstance(x, Mapping):
            columns = {name: np.asarray(values) for name, values in x.items()}
            shapes = {values.shape for values in columns.values()}
            if len(shapes) != 1 or len(shapes.pop()) != 1:
                raise InputError("Each column must hold one value for each record.")
            return cls(columns, None)
        array = np.asarray(x)
        return cls(dict(enumerate(array.reshape(len(array), math.prod(array.shape[1:])).T)), array.shape[1:])

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def take(self, rows: np.ndarray) -> "Records":
        return Records({name: values[rows] for name, values in self.columns.items()}, self.shape)

    def join(self, other: "Records") -> "Records":
        if (self.columns.keys(), self.shape) != (other.columns.keys(), other.shape):
            raise InputError("Members and non-members have different columns. Give both the same.")
        return Records({key: np.append(x, other.columns[key]) for key, x in self.columns.items()}, self.shape)

    def for_target(self) -> Any:
        if self.shape is None:
            return self.columns
        return np.stack(list(self.columns.values()), 1).reshape(len(self), *self.shape)


def is_text(values: np.ndarray) -> bool:
    return values.dtype.kind in "OSUT"


def vectoriser(known: Records) -> Callable[[Records], np.ndarray]:
    """The attacker's own encoding, learnt from the attacker's own records."""

    def by_kind(records: Records) -> dict[bool, np.ndarray]:
        kinds = {text: [x for x in records.columns.values() if is_text(x) == text] for text in (False, True)}
        return {text: np.stack(xs, 1).astype(str if text else float) for text, xs in kinds.items() if xs}

    def vectorise(records: Records) -> np.ndarray:
        parts = [encoders[text].transform(x) for text, x in by_kind(records).items()]
        return np.nan_to_num(np.hstack(parts), nan=-0.5).astype(np.float32)

    one_hot = OneHotEncoder(max_categories=50, handle_unknown="infrequent_if_exist", sparse_output=False)
    quantiles = QuantileTransformer(n_quantiles=min(100, len(known)), random_state=0)
    encoders = {text: (one_hot if text else quantiles).fit(x) for text, x in by_kind(known).items()}
    return vectorise


def require_disjoint(both: Records, members: int) -> None:
    """Refuses sets that share records. Twins within a set show how many across them are chance."""
    keys = [hash(repr(row)) for row in zip(*(x.tolist() for x in both.columns.values()), strict=True)]
    inside, outside = Counter(keys[:members]), Counter(keys[members:])
    m, n = members, len(keys) - members
    twin_pairs = sum(count * (count - 1) for counts in (inside, outside) for count in counts.values())
    expected = twin_pairs / (m * (m - 1) + n * (n - 1)) * m * n
    shared = sum(count * inside[key] for key, count in outside.items())
    if shared > 1.5 * expected + 2 * _SIGMAS * math.sqrt(expected):
        rows = sum(count for key, count in outside.items() if key in inside)
        raise InputError(f"The two sets overlap: {rows:,} non-members are also members. Remove them.")


def require_alike(x: np.ndarray, is_member: np.ndarray, rng: np.random.Generator) -> None:
    """Refuses sets that can be told apart with no answer from the target."""
    train, test = np.array_split(rng.permutation(len(x)), 2)
    model = fit_trees(x[train], is_member[train], seed=0, rounds=30)
    found = auc(model.decision_function(x[test]), is_member[test])
    if found and found > 0.5 + _SIGMAS * chance_deviation(is_member[test].sum(), (~is_member[test]).sum()):
        raise InputError(
            f"The two sets differ even without the model (AUC {found:.2f}), which would read as a leak. "
            "Draw both from one random split."
        )


def known_recipe(name: str) -> Train:
    """One of our own learners, on the attacker's encoding of the records."""
    fit = _RECIPES[_checks.choice("train", name, list(_RECIPES))]

    def train(x: Any, y: np.ndarray) -> Callable[[Any], np.ndarray]:
        vectorise = vectoriser(records := Records.of(x))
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
