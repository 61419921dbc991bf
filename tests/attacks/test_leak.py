import numpy as np
import pytest
from scipy.stats import binom
from sklearn.metrics import roc_curve

from tf_labelguard.attacks import Leak
from tf_labelguard.attacks._leak import measure


@pytest.mark.parametrize("decimals", [0, 1, 8])
@pytest.mark.parametrize("sign", [1, -1])
def test_true_positive_rate_is_read_off_the_roc_curve(decimals, sign):
    rng = np.random.default_rng(0)
    labels = rng.random(3001) < 0.2
    scores = (rng.normal(size=3001) + 2 * labels).round(decimals)
    expected = np.interp(0.01, *roc_curve(labels, scores)[:2])
    assert measure(sign * scores, labels).tpr_at_1pct_fpr == pytest.approx(expected)


def test_constant_scores_read_as_chance():
    leak = measure(np.zeros(50), np.arange(50) < 10)
    assert (leak.auc, leak.tpr_at_1pct_fpr) == (0.5, pytest.approx(0.01))


@pytest.mark.parametrize("positives", [1, 5, 100])
def test_random_scores_stay_in_the_band(positives):
    rng, labels = np.random.default_rng(0), np.arange(300) < positives
    leaks = [measure(rng.random(300), labels) for _ in range(3000)]
    assert sum(leak.auc > leak.chance for leak in leaks) <= 10
    assert max(leak.auc for leak in leaks) > leaks[0].chance - 0.05
    assert not any(leak.exceeds(0.5) for leak in leaks)


@pytest.mark.parametrize("positives", [1, 3, 20, 60, 1000])
@pytest.mark.parametrize("limit", [0.5, 0.7, 0.95])
def test_false_alarms_under_the_widest_law(positives, limit):
    # Each positive is above all negatives with probability `limit`, else below them all.
    above = np.arange(positives + 1)
    folded = np.maximum(above, positives - above) / positives
    alarms = [Leak(auc, 0, 1, positives, 10**6).exceeds(limit) for auc in folded]
    assert binom.pmf(above, positives, limit)[alarms].sum() < 1e-6


def test_a_real_excess_is_noticed():
    assert Leak(0.99, 0, 0.6, 100, 900).exceeds(0.7)
    assert Leak(0.73, 0, 0.6, 10**4, 10**5).exceeds(0.7)
    assert not Leak(1.0, 0, 0.6, 10**4, 10**5).exceeds(1.0)
    with pytest.raises(ValueError, match="NaN"):
        Leak(1.0, 0, 0.6, 10, 10).exceeds(float("nan"))
