import ml_dtypes
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support import folded_auc, leaky_batch

from tf_labelguard import _core

KEY = list(range(10))
GUARDS = {
    "sum-kl": lambda g, y, **options: _core.sum_kl_noise(g, y, sum_kl=0.16, noise_floor=8, **options),
    "max-norm": lambda g, y, **options: _core.max_norm_noise(g, **options),
}
each_guard = pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)
each_isa = pytest.mark.parametrize("isa", _core.supported_isas())


@each_isa
@pytest.mark.parametrize("width", [1, 7, 16, 133])
def test_class_statistics(isa, width):
    g, y = leaky_batch(5000, width)
    for label, (count, mean, variance) in enumerate(_core.class_statistics(g, y, isa=isa)):
        rows = g[y == label].astype(np.float64)
        assert count == len(rows)
        np.testing.assert_allclose(mean, rows.mean(0), rtol=1e-9)
        assert variance == pytest.approx(rows.var(0).mean(), rel=1e-9)


@pytest.mark.parametrize("rate", [0.002, 0.5, 0.9])
def test_auc_with_ties(rate):
    rng = np.random.default_rng(0)
    y = rng.random(3000) < rate
    scores = np.round(rng.normal(size=3000) + y, 1)
    wins, pairs = _core.count_pairs(scores, y)
    assert wins / pairs == pytest.approx(roc_auc_score(y, scores), abs=1e-12)


@each_guard
@each_isa
def test_instruction_sets_and_thread_counts_agree(guard, isa):
    g, y = leaky_batch(9001, 131)
    one = guard(g, y, key=KEY, isa=isa)[0]
    np.testing.assert_array_equal(guard(g, y, key=KEY, isa=isa, threads=3)[0], one)
    np.testing.assert_allclose(one, guard(g, y, key=KEY, isa="scalar")[0], atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value_survives(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    row = values[np.isfinite(values.astype(np.float32))][None]
    # Max-norm leaves its longest rows unchanged.
    assert _core.max_norm_noise(np.vstack([row, row]))[0][0].tobytes() == row.tobytes()


@each_guard
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("scale", [1e-6, 1, 3e3])
@pytest.mark.filterwarnings("ignore:overflow")
def test_16_bit_results_are_the_rounded_float32_ones(guard, dtype, scale):
    g, y = leaky_batch()
    narrow = (g * scale).astype(dtype)
    expected = guard(narrow.astype(np.float32), y, key=KEY)[0].astype(dtype)
    assert guard(narrow, y, key=KEY)[0].tobytes() == expected.tobytes()


def rare_run(guard, scale_at=lambda step: 1, keep_memory=True):
    """The noise level and positive count of each batch after the cold start, at a 0.1% rate."""
    memory, levels, counts = [], [], []
    for step in range(700):
        g, y = leaky_batch(rate=0.001, seed=step)
        sent, new, _ = guard(g * scale_at(step), y, key=[step, *KEY[1:]], memory=memory)
        memory = new if keep_memory else []
        levels.append(np.log(np.median(np.linalg.norm(sent.astype(float), axis=1)) / scale_at(step)))
        counts.append(y.sum())
    return np.array(levels[100:]), np.array(counts[100:])


@each_guard
@pytest.mark.parametrize("scale_at", [lambda step: 1, lambda step: 1e-12 if step % 100 < 50 else 2.0**15])
def test_batches_without_positives_look_like_the_rest(guard, scale_at):
    levels, counts = rare_run(guard, scale_at)
    assert folded_auc(counts == 0, levels) < 0.62
    assert folded_auc(counts[1:] == 0, np.abs(np.diff(levels))) < 0.62


@each_guard
def test_without_memory_they_stand_out(guard):
    levels, counts = rare_run(guard, keep_memory=False)
    assert folded_auc(counts == 0, levels) > 0.99


def test_a_positive_far_above_the_remembered_ones_is_still_hidden():
    memory = GUARDS["sum-kl"](*leaky_batch(), memory=[])[1]
    g, y = leaky_batch(positives=1)
    g[y == 1] *= 1000
    ranks = []
    for draw in range(200):
        norms = np.linalg.norm(GUARDS["sum-kl"](g, y, key=[draw, *KEY[1:]], memory=memory)[0], axis=1)
        ranks.append(np.mean(norms[y == 0] < norms[y == 1]))
    assert abs(np.mean(ranks) - 0.5) < 0.1
