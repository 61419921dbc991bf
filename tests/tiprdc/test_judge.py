"""The judge against releases whose true leak is known."""

import numpy as np
import pytest
from scipy import stats

from tf_labelguard import tiprdc
from tf_labelguard.tiprdc._attackers import attack
from tf_labelguard.tiprdc._judge import draw_from, has_collapsed

RNG = np.random.default_rng(0)
U = RNG.integers(2, size=4300)
PUBLIC, TEST = np.arange(300), np.arange(300, 4300)


def noise_of(records, width):
    """It follows from the seeds alone, so it can be subtracted."""
    return np.random.default_rng(records["noise_seed"].view(np.uint64)[0]).normal(
        size=(len(records["x"]), width)
    )


@pytest.mark.long
def test_fresh_noise_finds_a_leak_that_one_release_of_each_row_hides():
    x = RNG.choice([-1.0, 1.0], (len(U), 8))
    x[:, 2] = x[:, 0] * x[:, 1] * (2 * U - 1)  # Only three features together tell the class.

    def release(records):
        return {"features": records["x"] + 0.9 * noise_of(records, 8)}

    once = release({"x": x, "noise_seed": np.ones((1, 2), np.int64)})["features"]
    stated = tiprdc.judge_release(release, x[PUBLIC], U[PUBLIC], x[TEST], U[TEST])
    best_possible = stats.mannwhitneyu(
        *(np.tanh(once[:, :3] / 0.81).prod(1)[u == U] for u in (1, 0))
    ).statistic
    assert stated["attacker_auc"] == pytest.approx(best_possible / np.prod(np.bincount(U)), abs=0.04)
    assert (
        max(tiprdc.judge(once[PUBLIC], U[PUBLIC], once[TEST], U[TEST]).values())
        < stated["attacker_auc"] - 0.08
    )


def test_the_figures_for_a_shift_of_one_deviation():
    def release(records):
        return {"features": records["x"][:, None] + noise_of(records, 1)}

    single = attack(draw_from(release, {"x": U}), U, (PUBLIC, TEST), seed=0)
    assert single.best().attacker_auc == pytest.approx(stats.norm.cdf(0.5**0.5), abs=0.015)
    assert single.best().tpr_at_1pct_fpr == pytest.approx(stats.norm.sf(stats.norm.isf(0.01) - 1), abs=0.03)
    assert 0.004 < single.best().standard_error < 0.015
    assert single.on_several(5, seed=0).attacker_auc == pytest.approx(stats.norm.cdf(2.5**0.5), abs=0.015)


@pytest.mark.long
def test_a_leak_that_shows_only_on_new_rows_is_found():
    """As with an extractor that was fitted to the public rows, and hides them alone."""
    rows = np.arange(len(U))

    def release(records):
        return {"features": np.where(records["x"] < 3000, 0, U[records["x"]])[:, None] + noise_of(records, 1)}

    stated = tiprdc.judge_release(release, rows[:3000], U[:3000], rows[3000:], U[3000:])
    assert stated["attacker_auc"] == pytest.approx(stats.norm.cdf(0.5**0.5), abs=0.025)
    assert not stated["collapsed"]


def test_constant_features_have_collapsed_with_noise_or_without():
    assert has_collapsed(lambda rows, rng: np.ones((len(rows), 3)) + 1e-6 * U[rows, None], TEST, 0)
    assert has_collapsed(lambda rows, rng: 0.05 * U[rows, None] + rng.normal(size=(len(rows), 3)), TEST, 0)
    assert not has_collapsed(lambda rows, rng: U[rows, None] + rng.normal(size=(len(rows), 3)), TEST, 0)


def test_features_that_tell_nothing_read_as_chance():
    stated = tiprdc.judge_release(
        lambda r: {"features": noise_of(r, 3)}, U[PUBLIC], U[PUBLIC], U[TEST], U[TEST]
    )
    assert stated["attacker_auc"] < 0.52 and stated["tpr_at_1pct_fpr"] < 0.02 and stated["collapsed"]
    with pytest.raises(ValueError, match="one label for each row"):
        tiprdc.judge_release(None, U[PUBLIC], U[TEST], U[TEST], U[PUBLIC])
