"""The extractor's simple rival: the raw columns, with the most telling ones left out."""

import bisect

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import adjusted_mutual_info_score

from tf_labelguard._base._fitting import quietly
from tf_labelguard.tiprdc._attackers import AttackerFigures, class_columns
from tf_labelguard.tiprdc._codes import Coding, as_column
from tf_labelguard.tiprdc._table_recipes import TableSample


def least_telling_first(sample: TableSample) -> list[str]:
    """By what each input column alone says of the private attributes. Columns that never vary come last."""

    def tells(name: str) -> float:
        column = as_column(name, sample.raw[name][sample.train])
        codes = Coding.of_feature(name, column).encode(column)
        if codes.min() == codes.max():
            return np.inf
        return float(max(adjusted_mutual_info_score(u[sample.train], codes) for u in sample.private.values()))

    return sorted(sample.inputs, key=tells)


def rival_columns(
    sample: TableSample, order: list[str], validation: np.ndarray, leak: float, seed: int
) -> list[str]:
    """The longest start of `order` from which trees read no more than `leak`, and at least one column."""

    def leaks_more(count: int) -> bool:
        x = sample.dense_columns(order[:count])
        for classes in sample.private.values():
            trees = HistGradientBoostingClassifier(max_iter=50, early_stopping=False, random_state=seed)
            with quietly():
                probabilities = trees.fit(x[sample.train], classes[sample.train]).predict_proba(x[validation])
            if (
                AttackerFigures.of(probabilities, class_columns(classes[validation], trees.classes_)).auc
                > leak
            ):
                return True
        return False

    return order[: 1 + bisect.bisect_left(range(2, len(order) + 1), True, key=leaks_more)]
