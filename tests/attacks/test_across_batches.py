"""A pooled figure is never clearly below what its batches show, and pooling invents no leak."""

import numpy as np
import pytest
from attacks.stand_ins import World, sum_kl, unguarded

from tf_labelguard.attacks import ATTACKS, AttackSuite, Batch
from tf_labelguard.attacks._catalogue import ACCUMULATED_ATTACKS
from tf_labelguard.attacks._leak import measure

ROWS = 700


def restless_run(guard):
    """Two epochs in which the scale, the sign and the label rate all jump from batch to batch."""
    world, parts = World(width=16, signal=0.5), []
    for step in range(12):
        world.rate = (0.1, 0.85, 0.4)[step % 3]
        parts.append({**world.draw(ROWS), "ids": np.arange(ROWS) + ROWS * step})
    for step, rows in enumerate(2 * parts):
        factor = world.rng.choice([-1, 1]) * 10.0 ** world.rng.uniform(-4, 4)
        arrays = {**rows, "gradients": guard(rows, world.rng)}
        for name in ("gradients", "clean", "embeddings", "if_negative", "if_positive"):
            arrays[name] = factor * arrays[name]
        if step % 4 == 0:
            arrays["embeddings"] = -arrays["embeddings"]
        yield Batch(**arrays)


@pytest.fixture(scope="module", params=[unguarded, sum_kl(0), sum_kl(4)], ids=["none", "no floor", "floor"])
def pooled_and_alone(request):
    suite, alone = AttackSuite(), {name: [] for name in ATTACKS}
    for batch in restless_run(request.param):
        suite.observe(batch)
        for name, leak in suite.results(since=suite.batches - 1).items():
            alone[name].append(leak)
    return suite.results(), alone


@pytest.mark.parametrize("name", ATTACKS)
def test_every_attack_pools_to_what_its_batches_show(pooled_and_alone, name):
    pooled, alone = pooled_and_alone
    batches = alone["spectral" if name == "accumulated" else name.removeprefix("accumulated_")]
    weights = [leak.positives * leak.negatives for leak in batches]
    # A batch's own AUC is folded, so it is high by up to its standard error.
    typical = np.average([leak.auc - leak.standard_error for leak in batches], weights=weights)
    assert len(batches) >= 6
    assert pooled[name].auc > typical - 0.02
    if name not in ACCUMULATED_ATTACKS:
        found = np.average([leak.tpr_at_1pct_fpr for leak in batches], weights=weights)
        assert pooled[name].tpr_at_1pct_fpr > 0.85 * found - 0.03


def pooled(batches):
    suite = AttackSuite([], custom={"given": lambda gradients, _: gradients[:, 0]})
    for scores, labels in batches:
        suite.observe(Batch(scores, labels))
    return suite.results()["given"]


@pytest.mark.parametrize(("positives", "shift"), [(2, 20), (8, 20), (100, 20), (100, 0.5)])
def test_scores_whose_sign_flips_at_random(positives, shift):
    rng, labels = np.random.default_rng(0), np.arange(512) < positives
    scores = rng.normal(size=(60, 512)) + shift * labels
    leak = pooled((rng.choice([-1, 1]) * each, labels) for each in scores)
    assert leak.auc == pytest.approx(measure(scores.ravel(), np.tile(labels, 60)).auc, abs=0.01)


def test_one_huge_row_does_not_flatten_its_batch():
    rng, labels = np.random.default_rng(0), np.arange(512) < 100
    scores = rng.normal(size=(20, 512)) + 6 * labels
    scores[::2, 0] = 1e9
    leak = pooled((each, labels) for each in scores)
    assert min(leak.auc, leak.tpr_at_1pct_fpr, leak.tpr_at_0_1pct_fpr) > 0.97


@pytest.mark.parametrize(("rows", "positives"), [(2, 1), (256, 1), (256, 2), (64, 20)])
def test_the_repairs_find_nothing_in_random_scores(rows, positives):
    rng, labels = np.random.default_rng(0), np.arange(rows) < positives
    leaks = [pooled((rng.normal(size=rows), labels) for _ in range(60)) for _ in range(12)]
    assert all(leak.auc < leak.chance and leak.epsilon_lower == 0 for leak in leaks)
