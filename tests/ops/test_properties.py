"""Properties over generated batches, and the kernels on inputs that no wrapper would send."""

import re

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import leaky_batch, reached

import tf_labelguard as lg
from tf_labelguard.ops import _path

quick = settings(
    max_examples=25, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
magnitudes = st.floats(-12, 12).map(lambda exponent: 10.0**exponent)


@st.composite
def batches(draw, least=0):
    """At least `least` rows of each class."""
    rows = draw(st.integers(max(1, 2 * least), 200))
    positives = draw(st.integers(least, rows - least))
    return leaky_batch(rows, draw(st.integers(1, 40)), seed=draw(st.integers(0, 99)), positives=positives)


@pytest.mark.long
@settings(quick, max_examples=500)
@given(magnitudes, magnitudes, magnitudes, st.integers(1, 4096), st.floats(1e-4, 0.9999), st.floats(1e-3, 10))
def test_the_target_is_met_and_no_power_is_wasted(u, v, gap_sq, dim, rate, target):
    case = {"negative_variance": u, "positive_variance": v, "dim": dim, "mean_gap_sq": gap_sq}
    case["positive_rate"] = rate
    s = lg.solve_sum_kl(**case, sum_kl=target)
    sum_kl, _ = reached(case, s.negative_along, s.negative_across, s.positive_along, s.positive_across)
    assert sum_kl <= target * (1 + 1e-6)
    assert s.power == 0 or lg.solve_sum_kl(**case, power=0.99 * s.power).sum_kl > target * (1 - 1e-9)


@pytest.mark.parametrize("guard", [lg.ops.sum_kl_noise, lg.ops.max_norm_noise])
@quick
@given(batch=batches(least=2), exponent=st.integers(-60, 60))
def test_scaling_the_batch_scales_what_is_sent(guard, path, batch, exponent):
    g, y = batch
    sent, scaled = (
        guard(g * np.float32(unit), y, seed=0, path=path).numpy() / unit for unit in (1, 2.0**exponent)
    )
    np.testing.assert_allclose(scaled, sent, atol=1e-3 * np.abs(sent).max())


def skipped_rows(layer, g, y):
    g = tf.constant(g)
    with tf.GradientTape() as tape:
        tape.watch(g)
        out = layer(g, labels=y)
    return (tape.gradient(out, g, g).numpy() == g.numpy()).all(1).sum()


@pytest.mark.long
@quick
@given(batch=batches(), warm=st.booleans())
def test_no_batch_skips_the_mechanism(path, batch, warm):
    # Max-norm sends its longest row as it is, unless that is the only row.
    for layer, allowed in ((lg.SumKLNoise, 0), (lg.MaxNormAlignment, min(1, len(batch[1]) - 1))):
        guard = layer(seed=0, path=path)
        if warm:
            skipped_rows(guard, *leaky_batch(200, batch[0].shape[1]))
        assert skipped_rows(guard, *batch) <= allowed
    assert skipped_rows(lg.SumKLNoise(enabled=False), *batch) == len(batch[1])


def odd(dtype, *sizes):
    values = st.sampled_from(
        [0, 1, 1, 0.16, 64, -1, 1e30, np.nan, np.inf] if dtype.is_floating else [0, 1, 7]
    )
    flat = st.sampled_from([*sizes, *sizes, *sizes, 0, 1, 5]).flatmap(
        lambda n: st.lists(values, min_size=n, max_size=n)
    )
    return flat.map(lambda x: tf.constant(x, dtype))


@pytest.mark.long
@settings(quick, max_examples=400)
@given(st.data())
def test_kernels_answer_or_refuse_whatever_they_are_given(data):
    shape = data.draw(st.sampled_from([(4, 2)] * 6 + [(0, 2), (4, 0), (8,), (), (4, 2, 1)]))
    dtype = data.draw(st.sampled_from([tf.float16, tf.bfloat16, tf.float32, tf.float64]))
    g = tf.cast(np.random.default_rng(0).normal(size=shape), dtype)
    y = data.draw(st.just(tf.constant([0.0, 1, 0, 1])) | odd(tf.float32, 4))
    threads, key = data.draw(st.sampled_from([1, 2, 0, -1, 2**31 - 1, [1, 2]])), odd(tf.uint32, 10, 0)
    name, *rest = data.draw(
        st.tuples(st.just("sum_kl"), odd(tf.float64, 4), odd(tf.float64, 10, 0), key)
        | st.tuples(st.just("max_norm"), odd(tf.float32, 4, 0), odd(tf.float64, 3, 0), key)
    )
    try:
        sent = getattr(_path.kernels(), f"labelguard_{name}")(g, y, threads, *rest)[0]
    except tf.errors.InvalidArgumentError as error:
        assert not re.search(r"\d\.\d", error.message)  # No value is quoted.
    else:
        assert (sent.shape, sent.dtype) == (g.shape, dtype)
