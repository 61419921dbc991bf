"""The judge against releases whose true leak is known."""

import numpy as np
import pytest
from scipy import stats

from tf_labelguard import tiprdc
from tf_labelguard.tiprdc._attackers import attack, attack_from_new_rows
from tf_labelguard.tiprdc._receiver import Receiver

RNG = np.random.default_rng(0)
U = RNG.integers(2, size=4300)
PUBLIC, TEST = np.arange(300), np.arange(300, 4300)


def noise_of(records, width):
    """It follows from the seeds alone, so it can be subtracted."""
    return np.random.default_rng(records["noise_seed"].view(np.uint64)[0]).normal(
        size=(len(records["x"]), width)
    )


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

    receiver = Receiver(release, {"x": U, "other": RNG.random(len(U))}, takes_seeds=True, seed=0)
    single = attack(receiver.once, U, PUBLIC, TEST, seed=0)
    assert single.best().auc == pytest.approx(stats.norm.cdf(0.5**0.5), abs=0.015)
    assert single.best().tpr_at_1pct_fpr == pytest.approx(stats.norm.sf(stats.norm.isf(0.01) - 1), abs=0.03)
    assert 0.004 < single.best().standard_error < 0.015
    assert single.on_several(5, seed=0).auc == pytest.approx(stats.norm.cdf(2.5**0.5), abs=0.015)


def test_an_edit_is_sent_with_its_records_seed_so_noise_that_can_be_subtracted_shows():
    def release(records):
        return {"features": (records["x"] * records["other"])[:, None] + 9 * noise_of(records, 1)}

    receiver = Receiver(release, {"x": U, "other": RNG.random(len(U))}, takes_seeds=True, seed=0)
    edited = attack(
        lambda rows: receiver.edited(rows, "other", 2), U, PUBLIC, TEST, seed=0, network_only=True
    )
    assert edited.best().auc > 0.97


def test_every_edit_is_a_change_that_the_extractor_sees():
    def release(records):
        return {"features": np.stack([records["rare"] > 0, records["x"]], 1).astype(np.float32)}

    rare = np.where(np.arange(len(U)) % 50 == 0, 7.0, 0.0)
    inputs = {"constant": 0 * U, "unread": RNG.random(len(U)), "rare": rare, "x": U}
    receiver = Receiver(release, inputs, takes_seeds=False, seed=0)
    assert receiver.column_to_edit(list(inputs), TEST) == "rare"
    assert receiver.edited(TEST, "rare", 2)[:, 2].all()


def test_an_error_that_shows_only_on_new_rows_is_found():
    """As with laws that were fitted to the first half of the rows."""
    rng, (fitted, new) = np.random.default_rng(0), np.split(np.arange(len(U)), 2)

    def draw(rows):
        return (rng.normal(size=len(rows)) + np.where(rows < len(fitted), 0, U[rows]))[:, None]

    found = attack_from_new_rows(draw, U, fitted[:0], new, seed=0).best()
    assert found.auc == pytest.approx(stats.norm.cdf(0.5**0.5), abs=0.02)


def test_features_that_tell_nothing_read_as_chance():
    stated = tiprdc.judge_release(
        lambda r: {"features": noise_of(r, 3)}, U[PUBLIC], U[PUBLIC], U[TEST], U[TEST]
    )
    assert stated["attacker_auc"] < 0.52 and stated["tpr_at_1pct_fpr"] < 0.02
    with pytest.raises(ValueError, match="one label for each row"):
        tiprdc.judge_release(None, U[PUBLIC], U[TEST], U[TEST], U[PUBLIC])
