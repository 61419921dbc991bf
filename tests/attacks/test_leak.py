import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binom, norm
from sklearn.metrics import roc_auc_score, roc_curve

from tf_labelguard.attacks import Leak
from tf_labelguard.attacks._auc import Ranking, auc_difference, by_class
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


@pytest.mark.long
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


def test_the_standard_error_is_the_spread_of_the_auc():
    rng, labels = np.random.default_rng(0), np.arange(600) < 100
    rankings = [Ranking(*by_class(rng.normal(size=600) - labels, labels)) for _ in range(500)]
    aucs, errors = np.transpose([(each.auc, each.standard_error()) for each in rankings])
    assert aucs.mean() == pytest.approx(norm.cdf(-(0.5**0.5)), abs=0.005)
    assert errors.mean() == pytest.approx(aucs.std(), rel=0.1)


LAWS = {
    "gaussian": (lambda rng, m: rng.normal(1.2, size=m), norm.cdf(1.2 / 2**0.5)),
    "some exposed": (lambda rng, m: rng.normal(size=m) + 99 * (rng.random(m) < 0.6), 0.8),
    "some reversed": (lambda rng, m: np.where(rng.random(m) < 0.9, 99, -99), 0.9),
}


@pytest.mark.parametrize(("draw", "true_auc"), LAWS.values(), ids=LAWS)
@pytest.mark.parametrize("positives", [12, 200])
def test_auc_bounds_cover_the_truth(draw, true_auc, positives):
    rng, labels = np.random.default_rng(0), np.arange(positives + 500) < positives
    leaks = [measure(np.append(draw(rng, positives), rng.normal(size=500)), labels) for _ in range(300)]
    lower, upper = np.transpose([leak.bounds() for leak in leaks])
    assert upper.tolist() == [leak.auc_upper for leak in leaks]
    assert max(np.mean(lower > true_auc), np.mean(upper < true_auc)) <= 0.07
    assert np.mean(upper - lower) < 1.6 / positives**0.5


def randomised_response(epsilon, rows, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.random(rows) < 0.2
    return labels ^ (rng.random(rows) > expit(epsilon)), labels


@pytest.mark.parametrize("epsilon", [0.2, 1, 3])
def test_the_epsilon_bound_is_true_and_close(epsilon):
    bounds = []
    for seed in range(10):
        reports, labels = randomised_response(epsilon, 50_000, seed)
        blur = np.random.default_rng(seed + 99).random(50_000) * (seed % 2) / 2
        bounds.append(measure(reports + blur, labels).epsilon_lower)
    assert 0.9 * epsilon - 0.12 < min(bounds) <= max(bounds) < epsilon


@pytest.mark.parametrize("exposed", [False, True])
def test_certainty_that_the_auc_hides(exposed):
    rng = np.random.default_rng(0)
    labels = rng.random(20_000) < 0.5
    revealed = (labels == exposed) & (rng.random(20_000) < 0.46)
    leak = measure(rng.normal(size=20_000) + np.where(exposed, 99, -99) * revealed, labels)
    assert leak.auc == pytest.approx(expit(1), abs=0.01)
    assert leak.epsilon_lower > 5
    assert leak.exceeds(1, "epsilon_lower")
    assert leak.tpr_at_0_1pct_fpr == pytest.approx(0.46 if exposed else 0.002, abs=0.02)
    assert leak.exceeds(0.1, "tpr_at_1pct_fpr") == exposed


def test_a_report_that_repeats_counts_once():
    reports, labels = randomised_response(1, 300, seed=3)
    once = measure(reports.astype(float), labels)
    repeated = measure(np.tile(reports, 50).astype(float), np.tile(labels, 50), np.tile(np.arange(300), 50))
    assert (repeated.sightings, repeated.positives) == (pytest.approx(50), 50 * once.positives)
    for figure in ("auc", "chance", "auc_upper", "epsilon_lower"):
        assert getattr(repeated, figure) == pytest.approx(getattr(once, figure), abs=0.005)
    assert not repeated.exceeds(0.6)


def test_rate_bounds_cover_the_truth():
    rng, labels = np.random.default_rng(0), np.arange(3300) < 300
    leaks = [measure(rng.normal(size=3300) + 2 * labels, labels) for _ in range(100)]
    for figure, rate in (("tpr_at_1pct_fpr", 0.01), ("tpr_at_0_1pct_fpr", 0.001)):
        truth = norm.sf(norm.isf(rate) - 2)
        assert all(0 < leak.bounds(figure)[0] < truth < leak.bounds(figure)[1] for leak in leaks)
        assert not any(leak.exceeds(truth, figure) for leak in leaks)


def test_an_unknown_figure_is_named():
    with pytest.raises(ValueError, match="figure must be one of"):
        Leak(1.0, 0, 0.6, 10, 10).exceeds(0.5, "tpr")


def test_the_paired_error_is_the_spread_of_the_difference():
    rng, found = np.random.default_rng(0), []
    for _ in range(400):
        labels = rng.random(500) < 0.3
        scores = labels + rng.normal(size=500)
        others = scores + 0.5 * rng.normal(size=500)
        found.append(auc_difference(scores, others, labels))
    assert found[-1][0] == pytest.approx(roc_auc_score(labels, scores) - roc_auc_score(labels, others))
    differences, errors = np.transpose(found)
    assert errors.mean() == pytest.approx(differences.std(), rel=0.1)
