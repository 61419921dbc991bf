import numpy as np
import pytest
from attacks.stand_ins import World, attack, max_norm, pure_noise, sum_kl, unguarded
from sklearn.metrics import roc_auc_score

from tf_labelguard.attacks import GRADIENT_ATTACKS, AttackSuite, Batch, leak_report


@pytest.mark.parametrize(
    ("name", "broken", "least", "holding", "most"),
    [
        ("norm", unguarded, 0.9, max_norm, 0.6),
        ("direction", unguarded, 0.99, sum_kl(0), 0.65),
        ("spectral", unguarded, 0.99, sum_kl(0), 0.65),
        ("residual", sum_kl(0), 0.99, sum_kl(64), 0.56),
    ],
)
def test_breaks_one_guard_and_not_another(name, broken, least, holding, most):
    assert attack([name], broken).results()[name].auc > least
    assert attack([name], holding).results()[name].auc < most


def test_embedding_reads_features_and_not_canaries():
    suite = attack(["embedding"], pure_noise, World(signal=2, canary_share=0.2))
    assert suite.results()["embedding"].auc > 0.72
    on_canaries = suite.results(canaries=True)["embedding"]
    assert on_canaries.auc < on_canaries.chance


@pytest.mark.parametrize("scale", [1e-300, 1e-30, 1, 1e30, 1e300])
def test_norm_equals_scikit_learn_with_ties(scale):
    rng = np.random.default_rng(0)
    lengths, labels = rng.integers(0, 9, 500).astype(float), rng.random(500) < 0.3
    expected = roc_auc_score(labels, lengths)
    report = leak_report(np.outer(lengths, [3, 4]) * scale, labels, attacks=["norm"])
    assert report["norm"] == pytest.approx(max(expected, 1 - expected), abs=1e-9)


def test_one_huge_row_does_not_tie_the_others():
    assert leak_report([1e-30, 2e-30, 3e-30, 1e30], [0, 0, 1, 1], attacks=["norm"]) == {"norm": 1.0}


def test_each_batch_may_have_its_own_scale():
    world, plain, scaled = World(), AttackSuite(GRADIENT_ATTACKS), AttackSuite(GRADIENT_ATTACKS)
    for scale in (1e-30, 1e30, 1, 2**15, 1e-12):
        rows = world.draw(128)
        sent = sum_kl(1)(rows, world.rng)
        plain.observe(Batch(sent, rows["labels"], clean=rows["clean"]))
        scaled.observe(Batch(sent * scale, rows["labels"], clean=rows["clean"] * scale))
    for name in GRADIENT_ATTACKS:
        assert scaled.results()[name].auc == pytest.approx(plain.results()[name].auc, abs=1e-6)


def test_direction_spends_one_row_and_reuses_it():
    suite = AttackSuite(["direction"])
    for labels in ([0, 0], [1, 1, 1, 0], [0, 0, 0]):
        gradients = np.outer(0.5 - np.array(labels), [1, 2])
        suite.observe(Batch(gradients, labels, clean=gradients))
    leak = suite.results()["direction"]
    assert (leak.positives, leak.negatives, leak.auc) == (2, 4, 1.0)


def test_residual_follows_the_noise_from_one_class_to_the_other():
    world, suite = World(), AttackSuite(["residual"])
    for noisy_class in (True, False, False, True):
        rows = world.draw(512)
        noise = world.rng.normal(size=rows["clean"].shape) * (rows["labels"] == noisy_class)[:, None]
        suite.observe(Batch(rows["clean"] + 1e-4 * noise, rows["labels"]))
    assert suite.results()["residual"].auc > 0.99


def test_residual_pools_batches_narrower_than_the_cut():
    world = World(width=128, rate=0.3)
    assert not attack(["residual"], sum_kl(0), world, batches=2, rows=64).results()
    for batches in (6, 17):
        leak = attack(["residual"], sum_kl(0), world, batches=batches, rows=64).results()["residual"]
        assert leak.auc > 0.98
        assert leak.positives + leak.negatives == 64 * batches


@pytest.mark.parametrize(("guard", "least"), [(unguarded, 0.8), (sum_kl(0), 0.99)])
def test_residual_ignores_dead_columns_and_empty_directions(guard, least):
    world = World()
    rows = world.draw(2048)
    padded = np.pad(guard(rows, world.rng), [(0, 0), (50, 50)])
    assert leak_report(padded, rows["labels"], attacks=["residual"])["residual"] > least


@pytest.mark.parametrize("rows", [1, 4])
def test_tiny_batches_do_not_hide_a_leak(rows):
    results = attack(GRADIENT_ATTACKS, unguarded, batches=600 // rows, rows=rows).results()
    assert results["norm"].auc > 0.88
    assert results["spectral"].auc > 0.95


def test_a_cut_wider_than_the_batch():
    results = attack(GRADIENT_ATTACKS, unguarded, World(width=5000), batches=3, rows=64).results()
    assert results["spectral"].auc > 0.99
    assert "residual" not in results
