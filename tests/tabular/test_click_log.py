import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder

from tf_labelguard.tabular import Encoder, binary_labels, click_log

IDS = ["user_id", "ad_id", "site_id"]


def test_the_seed_fixes_the_log():
    one, same, other = (click_log(500, seed).columns["click"].values for seed in (1, 1, 2))
    assert np.array_equal(one, same) and not np.array_equal(one, other)


@pytest.mark.parametrize("rows", [1, 7])
def test_tiny_logs(rows):
    assert {len(column.values) for column in click_log(rows, 0).columns.values()} == {rows}


def test_ids_carry_most_of_the_signal():
    table = click_log(40_000, 0)
    clicks = binary_labels(table, "click").values

    def auc(names):
        features = Encoder.fit(table, names, np.arange(32_000)).transform(table)
        inputs = OneHotEncoder().fit_transform(np.hstack([features.ids, features.numeric.round()]))
        model = LogisticRegression(max_iter=300).fit(inputs[:32_000], clicks[:32_000])
        return roc_auc_score(clicks[32_000:], model.decision_function(inputs[32_000:]))

    assert clicks.mean() == pytest.approx(0.1, abs=0.01)
    assert auc(IDS) > 0.75
    assert 0.53 < auc([name for name in table.columns if name not in [*IDS, "click"]]) < 0.65
