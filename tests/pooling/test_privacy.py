"""What a partner can read from pooled labels, measured on what leaves the label holder."""

import math

import numpy as np
import pytest
from scipy import stats

from tf_labelguard._base._errors import InputError
from tf_labelguard.pooling import Pool, _noise, bounds, keyed_tokens, pool_labels
from tf_labelguard.pooling._release import CountRelease
from tf_labelguard.privacy._opening import create_throwaway_key

SUM_KL = 0.758


def canary_attack(key):
    """Each canary has a token of its own in both columns. The partner reads each token's soft label apart."""
    canaries = np.arange(12_000)
    labels = canaries % 2
    labeller = Pool(key).soft_labeller([({"a": canaries, "b": canaries}, labels, canaries)], sum_kl=SUM_KL)
    scores = labeller({"a": canaries, "b": canaries})
    auc = stats.mannwhitneyu(scores[labels == 1], scores[labels == 0]).statistic / 6000**2
    return auc, np.mean(scores[labels == 1] > np.quantile(scores[labels == 0], 0.99))


def test_a_partner_with_a_token_for_each_canary_nearly_reaches_the_bound_and_stays_under_it(tmp_path):
    """With OpenDP's noise. The margins are over five standard errors."""
    auc, found = canary_attack(tmp_path / "key")
    bound = bounds(SUM_KL)
    assert bound.max_auc - 0.04 < auc < bound.max_auc + 0.025
    assert found < bound.max_tpr_at_1pct_fpr + 0.04


def test_that_attack_breaks_half_the_noise(monkeypatch, key):
    add_noise = _noise.add_noise
    monkeypatch.setattr(
        _noise, "add_noise", lambda counts, variance, rng: add_noise(counts, variance / 2, rng)
    )
    assert canary_attack(key)[0] > bounds(SUM_KL).max_auc + 0.025


def release_in(folder):
    (path,) = folder.glob("key.account/pooled/*")
    return CountRelease(folder / "key.account", f"pooled/{path.name}")


def released(folder, groups, labels, **names):
    """The noisy counts of a first release, each over its noise's deviation. Seeded, so the noise repeats."""
    folder.mkdir()
    key = create_throwaway_key(folder / "key", 0)
    pool_labels(groups, labels, sum_kl=SUM_KL, key_file=key, **{"ids": np.arange(len(labels)), **names})
    release = release_in(folder)
    counts = [*(column["noisy"] for column in release.tokens()), np.array([release.header.noisy_total])]
    deviations = np.sqrt(release.header.variances) * _noise.GRID
    return np.concatenate([each / deviation for each, deviation in zip(counts, deviations, strict=True)])


ROWS = np.arange(1000)
CRAFTED = {
    "one token in every column": (np.zeros((1000, 5), int), {}),
    "equal columns": (np.stack([ROWS] * 3, axis=1), {}),
    "large and small groups": ({"a": ROWS, "b": ROWS % 2, "c": [None, "x"] * 500}, {}),
    "one example many times": ({"a": np.maximum(ROWS, 99) % 7}, {"ids": np.maximum(ROWS, 99)}),
    "a user's rows in one group": ({"a": ROWS // 128}, {"users": ROWS // 128}),
}


def shift_by_the_first_owner(folder, groups, **names):
    owners, labels = next(iter(names.values()), ROWS), ROWS >= 500
    changed = labels | (owners == owners[0])
    shift = released(folder / "a", groups, labels, **names) - released(folder / "b", groups, changed, **names)
    return np.sum(shift**2)


@pytest.mark.parametrize("case", CRAFTED)
def test_one_label_or_user_moves_the_release_by_exactly_the_stated_sum_kl(tmp_path, case):
    groups, names = CRAFTED[case]
    assert shift_by_the_first_owner(tmp_path, groups, **names) == pytest.approx(SUM_KL)


def test_a_users_weights_are_rounded_down(tmp_path):
    assert 0.9 * SUM_KL < shift_by_the_first_owner(tmp_path, {"a": 0 * ROWS}, users=ROWS // 37) < SUM_KL


def test_a_partner_who_knows_every_other_label_reaches_the_bound(tmp_path):
    """The likelihood ratio of each canary, from its two counts and the total less all other labels."""
    canaries = np.arange(100_000)
    groups, labels = {"a": canaries, "b": canaries}, canaries % 2
    counts = released(tmp_path / "a", groups, labels)
    own, _, total = np.sqrt(release_in(tmp_path / "a").header.variances)
    # One release has one total, so each canary is given a draw of that noise of its own.
    totals = _noise.add_noise(labels * _noise.GRID, total**2, np.random.default_rng(1)) / _noise.GRID
    scores = counts[:-1].reshape(2, -1).sum(axis=0) / own + totals / total**2
    auc = stats.mannwhitneyu(scores[labels == 1], scores[labels == 0]).statistic / 50_000**2
    assert auc == pytest.approx(bounds(SUM_KL).max_auc, abs=0.008)


def test_the_same_noisy_counts_give_bit_identical_soft_labels(monkeypatch, tmp_path):
    rng = np.random.default_rng(0)
    groups, noisy, add_noise = rng.integers(30, size=(2000, 2)), [], _noise.add_noise
    monkeypatch.setattr(_noise, "add_noise", lambda *given: noisy.append(add_noise(*given)) or noisy[-1])
    first = pool_labels(
        groups, groups[:, 0] < 10, sum_kl=SUM_KL, ids=np.arange(2000), key_file=tmp_path / "a"
    )
    monkeypatch.setattr(_noise, "add_noise", lambda *given: noisy.pop(0))
    second = pool_labels(
        groups, rng.random(2000) < 0.01, sum_kl=SUM_KL, ids=np.arange(2000), key_file=tmp_path / "b"
    )
    assert first.tobytes() == second.tobytes() and first.std() > 0.3


def test_the_noise_is_secret_integer_and_gaussian():
    first, second = (_noise.add_noise(np.full(4000, 5 * _noise.GRID), 3.0, None) for _ in range(2))
    assert first.dtype == np.int64 and np.mean(first == second) < 0.01
    assert stats.kstest(first / _noise.GRID, stats.norm(5, math.sqrt(3)).cdf).pvalue > 1e-7


@pytest.mark.parametrize(
    ("groups", "labels", "message"),
    [
        ([1, 2], [0, 2], "0 or 1"),
        ([1, 2], [0, np.nan], "0 or 1"),
        ([1, 2], ["0", "1"], "0 or 1"),
        ([1, 2], [0, 1, 1], "one label for each"),
        ({"a": [[1, 1], [2, 3]]}, [0, 1], "one number or text"),
        ({"a": [[1], [2, 3]]}, [0, 1], "one number or text"),
        ({"a": [1, 2], "b": [1]}, [0, 1], "differ in length"),
        ({}, [], "1 to 256 columns"),
        (np.zeros((2, 300)), [0, 1], "1 to 256 columns"),
        ([], [], "no rows"),
    ],
)
def test_what_would_break_the_sensitivity_is_refused(groups, labels, message, key):
    with pytest.raises(InputError, match=message):
        pool_labels(groups, labels, sum_kl=SUM_KL, ids=np.arange(len(labels)), key_file=key)


@pytest.mark.parametrize("sum_kl", [0, -1, np.inf, np.nan, 1e-300, "1"])
def test_a_bad_sum_kl_is_refused(sum_kl, key):
    with pytest.raises(ValueError, match="sum_kl"):
        pool_labels([1, 2], [0, 1], sum_kl=sum_kl, ids=[1, 2], key_file=key)


def test_the_bounds_of_one_release():
    assert bounds(0.758)[2:] == pytest.approx((0.731, 0.0727), abs=3e-4)
    assert bounds(0.128).max_auc == pytest.approx(0.6, abs=3e-4)
    assert bounds(1e4).max_auc == 1 and bounds(1e-14).epsilon == 0


@pytest.mark.parametrize("epsilon", [0.0, 1.0])
def test_the_bounds_with_randomised_response_match_a_simulation_and_an_integral(epsilon):
    rng, truth = np.random.default_rng(0), np.repeat([1.0, -1.0], 200_000)
    reports = np.where(rng.random(len(truth)) < 1 / (1 + math.exp(-epsilon)), truth, -truth)
    scores = rng.normal(truth * SUM_KL / 2, math.sqrt(SUM_KL)) + epsilon * reports
    positives, negatives = np.split(scores, 2)
    bound = bounds(SUM_KL, epsilon)
    assert np.mean(positives > negatives) == pytest.approx(bound.max_auc, abs=0.004)
    assert np.mean(positives > np.quantile(negatives, 0.99)) == pytest.approx(
        bound.max_tpr_at_1pct_fpr, abs=0.006
    )
    # Delta is the mass by which one label's density of the score exceeds e^epsilon times the other's.
    grid, step = np.linspace(-12, 12, 240_001, retstep=True)
    keep, score = 1 / (1 + math.exp(-epsilon)), stats.norm(SUM_KL / 2, math.sqrt(SUM_KL))
    density = keep * score.pdf(grid - epsilon) + (1 - keep) * score.pdf(grid + epsilon)
    excess = np.maximum(density - math.exp(bound.epsilon) * density[::-1], 0).sum() * step
    assert excess == pytest.approx(bound.delta, rel=1e-3)


def test_keyed_tokens_show_only_which_values_are_equal():
    values = ["a", "b", "a", 7, "7.0"]
    tokens = keyed_tokens(b"k" * 16, "site", values)
    assert tokens[0] == tokens[2] and tokens[3] == tokens[4] != 7 and len(set(tokens)) == 3
    np.testing.assert_array_equal(keyed_tokens(b"k" * 16, "site", values), tokens)
    for key, name in ((b"K" * 16, "site"), (b"k" * 16, "user")):
        assert not set(keyed_tokens(key, name, values)) & set(tokens)
    with pytest.raises(ValueError, match="16 secret bytes"):
        keyed_tokens(b"", "site", values)
