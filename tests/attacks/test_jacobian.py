import numpy as np
import pytest
from attacks.stand_ins import World, randomised, sum_kl

from tf_labelguard.attacks import AttackSuite, Batch

NAMES = ["spectral", "jacobian", "accumulated", "accumulated_jacobian", "informed", "accumulated_informed"]


def over_epochs(guard, epochs, rows=24_576, *, redraw=True, shuffle_embeddings=False, names=NAMES):
    world, suite = World(canary_share=1, signal=0, rate=0.25), AttackSuite(names)
    data = world.draw(rows)
    if shuffle_embeddings:
        data["embeddings"] = world.rng.permutation(data["embeddings"])
    once = guard(data, world.rng)
    for _ in range(epochs):
        for ids in world.rng.permutation(rows).reshape(-1, 512):
            part = {name: array[ids] for name, array in data.items()}
            suite.observe(Batch(guard(part, world.rng) if redraw else once[ids], **part, ids=ids))
    return suite.results(canaries=True)


@pytest.mark.long
def test_each_attacker_gains_by_what_it_knows_and_by_epochs():
    auc = {name: leak.auc for name, leak in over_epochs(sum_kl(16), 3).items()}
    assert auc["spectral"] + 0.04 < auc["jacobian"] < auc["informed"]
    assert auc["accumulated"] + 0.04 < auc["accumulated_jacobian"] < auc["accumulated_informed"]
    assert auc["accumulated_jacobian"] > auc["jacobian"] + 0.05
    assert auc["accumulated_informed"] > auc["informed"] + 0.05


def test_an_embedding_that_tells_nothing_of_the_jacobian_costs_little():
    leaks = over_epochs(sum_kl(16), 1, shuffle_embeddings=True, names=["spectral", "jacobian"])
    assert leaks["jacobian"].auc == pytest.approx(leaks["spectral"].auc, abs=0.015)


def test_no_sum_over_epochs_passes_a_label_that_was_drawn_once():
    leaks = over_epochs(randomised(0.731), 4, rows=8192, redraw=False)
    assert leaks["accumulated_informed"].auc == pytest.approx(0.731, abs=0.02)
    assert max(leak.auc for leak in leaks.values()) < 0.755
    assert 0.6 < max(leak.epsilon_lower for leak in leaks.values()) < 1


def test_asking_for_results_changes_none():
    world, often, once = World(), AttackSuite(NAMES), AttackSuite(NAMES)
    for step in range(5):
        rows = world.draw(300)
        batch = Batch(sum_kl(4)(rows, world.rng), **rows, ids=np.arange(300) + 100 * step)
        often.observe(batch)
        often.results()
        once.observe(batch)
    assert often.results() == once.results()
    assert list(once.results()) == NAMES


def test_attacks_that_share_an_attacker_score_only_the_batches_given_to_each():
    world, suite = World(), AttackSuite(NAMES)
    rows = world.draw(300)
    for names in (NAMES[:2], ["informed"], ["accumulated_informed", "accumulated_jacobian"]):
        suite.observe(Batch(sum_kl(4)(rows, world.rng), **rows, ids=np.arange(300)), only=names)
    scored = {name: leak.positives + leak.negatives for name, leak in suite.results().items()}
    assert scored == {"spectral": 300, "jacobian": 300, "informed": 300}
