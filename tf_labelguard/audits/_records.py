"""Records as columns by name, and the checks that two sets of them can be compared."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer

from tf_labelguard._base._errors import InputError
from tf_labelguard.attacks._auc import auc, chance_deviation
from tf_labelguard.attacks._learners import fit_trees

_SIGMAS = 4.9  # A false alarm under one in a million.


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


class Vectoriser:
    """The attacker's own encoding, learnt from the attacker's own records."""

    def __init__(self, known: Records) -> None:
        one_hot = OneHotEncoder(max_categories=50, handle_unknown="infrequent_if_exist", sparse_output=False)
        quantiles = QuantileTransformer(n_quantiles=min(100, len(known)), random_state=0)
        self._encoders = {
            text: (one_hot if text else quantiles).fit(x) for text, x in self._parts(known).items()
        }

    @staticmethod
    def _parts(records: Records) -> dict[bool, np.ndarray]:
        kinds = {text: [x for x in records.columns.values() if is_text(x) == text] for text in (False, True)}
        return {text: np.stack(xs, 1).astype(str if text else float) for text, xs in kinds.items() if xs}

    def __call__(self, records: Records) -> np.ndarray:
        parts = [self._encoders[text].transform(x) for text, x in self._parts(records).items()]
        return np.nan_to_num(np.hstack(parts), nan=-0.5).astype(np.float32)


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
