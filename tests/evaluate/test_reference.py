import keras
import numpy as np
import pytest

import tf_labelguard as lg
from tf_labelguard.evaluate._blueprint import table_blueprint
from tf_labelguard.tabular import Column, Table


def conversions(rows=60_000):
    """0.2% positives, visitors who rarely return, and a time that says nothing."""
    rng = np.random.default_rng(3)
    ads, visitors = rng.integers(25, size=rows), rng.integers(20_000, size=rows)
    columns = {
        "ad": Column.from_codes(ads, map(str, range(25))),
        "visitor": Column.from_codes(visitors, map(str, range(20_000))),
        "second": Column.from_numbers(1.7e9 + np.arange(rows), "time"),
        "sale": Column.from_numbers((rng.random(rows) < np.where(ads < 2, 0.02, 0.0005)).astype(float)),
    }
    return Table(rows, columns)


@pytest.mark.long
def test_rare_labels_stay_calibrated_on_later_rows():
    options = {"label": "sale", "time": "second", "guards": ["none", "label-dp:1"], "epochs": 1}
    result = lg.evaluate.compare(lg.reference.WideAndDeep(), conversions(), **options)
    assert all(0.6 < run.utility("calibration").mean < 1.6 for run in result.runs)
    assert result.named("none").utility("test_auc").mean > 0.75


def test_the_positive_rate_does_not_reach_the_shadow():
    task = lg.evaluate.Task.of(conversions(5000), "sale")
    split = task.split(1)
    flipped = lg.evaluate.Split(1 - split.labels, split.canaries, split.train, split.validation, split.test)

    def first_logits(labelled):
        blueprint = table_blueprint(lg.reference.WideAndDeep(), task, labelled)
        keras.utils.set_random_seed(0)
        model = blueprint.assemble(guard="label-dp:1")
        features = blueprint.features(np.arange(50))
        return np.asarray(model(features)), np.asarray(model.shareable()(features))

    (served, shared), (other_served, other_shared) = first_logits(split), first_logits(flipped)
    assert served.mean() == pytest.approx(np.log(split.positive_rate), abs=0.5) and other_served.min() > 4
    np.testing.assert_array_equal(shared, other_shared)
