"""The lower bound on epsilon, from what a real label DP guard sends over several epochs."""

import keras
import numpy as np
import pytest

import tf_labelguard as lg

ROWS, EPSILON = 6144, 1.0


def highest_bound(key, *, fresh_ids=False, unguarded_share=0.0):
    rng = np.random.default_rng(0)
    embeddings, labels = rng.normal(size=(ROWS, 4)).astype("f"), (rng.random(ROWS) < 0.4).astype("f")
    keras.utils.set_random_seed(0)
    head = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
    party = lg.ActiveParty(head, guard=f"label-dp:{EPSILON}", key_file=key)
    suite = lg.attacks.AttackSuite(["norm", "spectral", "cluster", "jacobian", "accumulated"])
    for epoch in range(4):
        for ids in rng.permutation(ROWS).reshape(-1, 2048):
            sent = np.array(
                party.train_step(embeddings[ids], labels[ids], ids=ids + fresh_ids * epoch * ROWS)
            )
            sent[(ids < unguarded_share * ROWS) & (labels[ids] == 1)] *= 100
            suite.observe(lg.attacks.Batch(sent, labels[ids], embeddings=embeddings[ids], ids=ids))
    return max(leak.epsilon_lower for leak in suite.results().values())


@pytest.mark.long
def test_it_stays_under_the_stated_epsilon(key):
    bound = highest_bound(key)
    assert 0.6 < bound < EPSILON


@pytest.mark.parametrize("fault", [{"fresh_ids": True}, {"unguarded_share": 0.1}], ids=["redrawn", "marked"])
def test_it_exceeds_the_stated_epsilon_of_a_broken_guard(fault, key):
    bound = highest_bound(key, **fault)
    assert bound > 1.5 * EPSILON
