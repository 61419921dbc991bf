"""A table extractor's simple rival: the raw columns, with the most telling ones left out."""

import bisect
from collections.abc import Sequence

import numpy as np
from sklearn.metrics import adjusted_mutual_info_score

from tf_labelguard.attacks._learners import fit_trees
from tf_labelguard.tabular import Table
from tf_labelguard.tiprdc._attackers import AttackerFigures, class_columns
from tf_labelguard.tiprdc._codes import Coding
from tf_labelguard.tiprdc._encodings import Encoding


def least_telling_first(
    table: Table, names: Sequence[str], private: Sequence[np.ndarray], rows: np.ndarray
) -> list[str]:
    """By what each column alone says of the private attributes. Columns that never vary come last."""

    def tells(name: str) -> float:
        column = table.columns[name].take(rows)
        codes = Coding.of_feature(name, column).encode(column)
        if codes.min() == codes.max():
            return np.inf
        return float(max(adjusted_mutual_info_score(classes[rows], codes) for classes in private))

    return sorted(names, key=tells)


def features_of(encoding: Encoding, names: Sequence[str]) -> np.ndarray:
    return np.ascontiguousarray(encoding.x[:, [name in names for name in encoding.column_of_feature]])


def rival_columns(
    encoding: Encoding,
    order: list[str],
    private: Sequence[np.ndarray],
    rows: tuple[np.ndarray, np.ndarray],
    leak: float,
    seed: int,
) -> list[str]:
    """The longest start of `order` from which trees read no more than `leak`, and at least one column."""
    known, scored = rows

    def read(x: np.ndarray, classes: np.ndarray) -> float:
        trees = fit_trees(x[known], classes[known], seed=seed, rounds=50)
        labels = class_columns(classes[scored], trees.classes_)
        return AttackerFigures.of(trees.predict_proba(x[scored]), labels).auc

    def leaks_more(count: int) -> bool:
        return any(read(features_of(encoding, order[:count]), classes) > leak for classes in private)

    return order[: 1 + bisect.bisect_left(range(2, len(order) + 1), True, key=leaks_more)]
