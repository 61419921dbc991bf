"""The monitor notices embeddings that single out a few rows."""

import numpy as np
import pytest
import tensorflow as tf
from monitor.loops import loop
from support import leaky_batch

import tf_labelguard as lg
from tf_labelguard.guards._step_parts import Crossing
from tf_labelguard.monitor._recorder import count_batch

RNG = np.random.default_rng(0)
HONEST = RNG.normal(size=(1024, 16)).astype("f")
TARGETS = np.arange(1024) < 30


def with_targets(others, special):
    return np.where(TARGETS[:, None], special, others).astype("f")


CRAFTED = {
    "two constants": with_targets(HONEST[0], HONEST[1]),
    "two constants with jitter": with_targets(HONEST[0] + 0.01 * HONEST, HONEST[1]),
    "zeros and a tiny vector": with_targets(0, 1e-6 * HONEST[1]),
    "a large vector": with_targets(HONEST, 30 * HONEST[1]),
    "a vector too large to square": with_targets(HONEST, 1e30 * HONEST[1]),
}
NOT_CRAFTED = {
    "normal": HONEST,
    "all equal": np.ones_like(HONEST),
    "a dozen campaigns": HONEST[RNG.zipf(1.5, 1024) % 12],
    "heavy tails": HONEST * RNG.lognormal(0, 0.7, (1024, 1)).astype("f"),
    "not finite": np.full_like(HONEST, np.nan),
    "empty": HONEST[:0],
}


@pytest.mark.parametrize("name", [*CRAFTED, *NOT_CRAFTED])
def test_both_paths_single_out_the_same_rows_and_count_alike(name):
    embeddings = {**CRAFTED, **NOT_CRAFTED}[name]
    clean, labels = leaky_batch(len(embeddings))
    arrays = embeddings, clean, HONEST[: len(labels)], labels, np.array([2, np.nan, 0])
    native, portable = (
        count_batch(Crossing(*map(tf.constant, arrays), path, 0)) for path in ("native", "portable")
    )
    np.testing.assert_allclose(native[0], portable[0])
    np.testing.assert_array_equal(marks := native[1].numpy(), portable[1])
    assert np.array_equal(marks, TARGETS) if name in CRAFTED else not marks.any()


@pytest.mark.parametrize("jit", [False, True])
def test_one_crafted_row_between_samples_is_noticed(jit):
    monitor, step = loop(lg.LeakageTap(), jit=jit)
    crafted = HONEST.copy()
    crafted[7] *= 1000
    for count in range(1, 16):
        step(*leaky_batch(), crafted if count == 9 else HONEST)
    assert monitor.report.crafted_batches == 0
    with pytest.warns(RuntimeWarning, match="look crafted: in 1 of 16 batches"):
        assert step(*leaky_batch(), HONEST).scalars()["guard/crafted_batches"] == 1


@pytest.mark.parametrize("floor", [64, None])
@pytest.mark.filterwarnings("ignore:The partner's embeddings look crafted", "ignore:Label leak over budget")
def test_a_budget_covers_the_rows_that_are_singled_out(floor):
    monitor, step = loop(lg.SumKLNoise(noise_floor=floor, seed=0), budget=0.75)
    rng, jacobian = np.random.default_rng(0), with_targets(HONEST[2], HONEST[3])
    for _ in range(40):
        y = (rng.random(1024) < 0.3).astype("f")
        step((0.5 - y)[:, None] * jacobian, y, CRAFTED["two constants"])
    if floor:
        assert (monitor.breach.attack, monitor.breach.auc > 0.9) == ("crafted", True)
    else:
        assert (monitor.breach, monitor.report.leaks["crafted"].auc < 0.72) == (None, True)
