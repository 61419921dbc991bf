import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import tf_labelguard as lg
from tf_labelguard._base._errors import InputError
from tf_labelguard.pooling import Pool
from tf_labelguard.privacy._opening import throwaway_key


def log(rows, base, seed=0):
    """Groups, labels, and the labels' true probabilities."""
    effects, rng = np.random.default_rng(9).normal(size=(2, 100)), np.random.default_rng(seed)
    groups = rng.integers(100, size=(rows, 2))
    truth = expit(base + effects[0, groups[:, 0]] + effects[1, groups[:, 1]])
    return groups, rng.random(rows) < truth, truth


def fitted(groups, labels, sum_kl):
    return labeller_of([(groups, labels, np.arange(len(labels)))], sum_kl)


def labeller_of(batches, sum_kl):
    with throwaway_key(0) as key:
        return Pool(key).soft_labeller(batches, sum_kl=sum_kl)


@pytest.mark.parametrize(("base", "most_lost"), [(-1, 0.005), (-6, 0.04), (5, 0.02)])
def test_soft_labels_are_calibrated_and_rank_nearly_as_the_truth_does(base, most_lost):
    groups, labels, truth = log(60_000, base)
    soft = fitted(groups, labels, sum_kl=0.758)(groups)
    unseen = np.random.default_rng(1).random(len(truth)) < truth
    assert soft.dtype == np.float32 and soft.shape == labels.shape
    assert soft.sum() == pytest.approx(labels.sum(), abs=15)
    assert roc_auc_score(unseen, soft) > roc_auc_score(unseen, truth) - most_lost


def test_the_fit_uses_all_days_even_those_that_are_not_given_again(key):
    pool, errors = Pool(key), []
    groups, _, truth = log(5000, -1, seed=99)
    for day in range(8):
        batch = (*log(400, -1, day)[:2], 1000 * day + np.arange(400))
        errors.append(np.mean((pool.soft_labeller([batch], sum_kl=4)(groups) - truth) ** 2))
    assert errors[-1] < errors[0] / 2
    assert lg.PooledLabels(key_file=key).privacy_statement().sum_kl == 4


def test_batches_and_spellings_do_not_change_the_result(monkeypatch):
    groups, labels, _ = log(3000, -1)
    expected = fitted(groups, labels, sum_kl=1)(groups)
    for module in ("_counting", "_release"):
        monkeypatch.setattr(f"tf_labelguard.pooling.{module}.BATCH_CELLS", 500)
    spelt = {"b": groups[:, 1].astype(float), "a": groups[:, :1].astype(str)}
    parts = (
        ({name: x[rows] for name, x in spelt.items()}, labels[rows, None], rows)
        for rows in np.split(np.arange(3000), 3)
    )
    np.testing.assert_allclose(labeller_of(parts, sum_kl=1)(spelt), expected, atol=1e-5)


def test_a_token_that_was_never_counted_gets_a_middling_label():
    words = np.array(["good", "bad"] * 500)
    labeller = fitted({"ad": words}, words == "good", sum_kl=1)
    good, new, bad = labeller({"ad": ["good", "new", "bad"]})
    assert good > 0.9 > new > 0.1 > bad and labeller.positive_rate == pytest.approx(0.5, abs=0.01)
    with pytest.raises(InputError, match="were pooled"):
        labeller({"site": ["good"]})


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("sum_kl", [1e-9, 1, 1e9])
@pytest.mark.parametrize("labels", [[1], [0] * 50, [1] * 50, [0, 1] * 25])
def test_odd_logs_give_probabilities(labels, sum_kl):
    groups = np.arange(len(labels)) % 2
    soft = fitted(groups, labels, sum_kl)(groups)
    assert ((soft >= 0) & (soft <= 1)).all()
    assert sum_kl < 1e9 or len(labels) == 1 or np.abs(soft - labels).max() < 0.2


def test_tokens_learn_from_those_that_keep_the_same_company():
    """Each user keeps to one genre, which no column names. By their own counts alone the error is 0.078."""
    rng = np.random.default_rng(0)
    user = rng.integers(400, size=30_000)
    groups = {"user": user, "film": 10 * rng.integers(400, size=30_000) + user % 10}
    truth = expit(np.linspace(-2, 0, 10)[user % 10])
    soft = fitted(groups, rng.random(30_000) < truth, sum_kl=0.056)(groups)
    assert np.sqrt(np.mean((soft - truth) ** 2)) < 0.045


def test_many_columns_that_say_the_same_do_not_upset_the_fit():
    rng = np.random.default_rng(0)
    causes = rng.normal(size=(30_000, 3))
    groups = np.floor(causes @ rng.normal(size=(3, 40)) + 0.2 * rng.normal(size=(30_000, 40)))
    truth = expit(-3 + causes[:, 0] + causes[:, 1] ** 2 / 2)
    labels, unseen = rng.random((2, 30_000)) < truth
    soft = fitted(groups, labels, sum_kl=0.056)(groups)
    assert roc_auc_score(unseen, soft) > roc_auc_score(unseen, truth) - 0.06
