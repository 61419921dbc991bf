"""The judge against releases whose true leak is known."""

import keras
import numpy as np
import pytest
from scipy import stats

from tf_labelguard import tiprdc
from tf_labelguard.migrations._extractor import SeedOnlyRelease
from tf_labelguard.tiprdc._attackers import attack
from tf_labelguard.tiprdc._judge import draw_from, has_collapsed, real_edits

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


class Product(keras.layers.Layer):
    """An edit of "other" moves it by an amount that tells the class."""

    def call(self, x):
        return keras.ops.cast((0.01 + x["u"]) * x["other"], "float32")[:, None]


@pytest.mark.parametrize(("kind", "subtractable"), [(SeedOnlyRelease, True), (tiprdc.Release, False)])
def test_an_edit_is_sent_with_its_records_seed_so_noise_that_can_be_subtracted_shows(kind, subtractable):
    release = kind(keras.Sequential([keras.Input([1]), keras.layers.Identity()]), 9.0, Product())
    inputs = {"constant": 0.0 * U, "other": np.random.default_rng(0).random(len(U)), "u": 1.0 * U}
    column, edits = real_edits(release, inputs, list(inputs), seed=0)
    found = attack(edits, U, (PUBLIC, TEST), 0, "network").best().attacker_auc
    assert column == "other"
    assert found > 0.97 if subtractable else found < 0.56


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
