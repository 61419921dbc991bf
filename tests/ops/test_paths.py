import numpy as np
import pytest
import tensorflow as tf
from support import leaky_batch, run_python

import tf_labelguard as lg
from tf_labelguard import _core
from tf_labelguard.ops import _chacha, _class_memory, _max_norm, _path, _preset_noise, _sum_kl


def op_types(function, *arguments):
    graph = tf.function(function).get_concrete_function(*arguments).graph.as_graph_def()
    return {node.op for node in [*graph.node, *(n for f in graph.library.function for n in f.node_def)]}


def test_the_path_can_be_forced_and_read(monkeypatch):
    g, y = leaky_batch()
    assert lg.ops.active_path() == "native"
    assert "LabelguardSumKl" in op_types(lg.ops.sum_kl_noise, g, y)
    monkeypatch.setenv("LABELGUARD_PATH", "portable")
    assert lg.ops.active_path() == "portable"
    assert not [op for op in op_types(lg.ops.sum_kl_noise, g, y) if "Labelguard" in op or "PyFunc" in op]


def test_native_under_xla_is_refused():
    with pytest.raises(ValueError, match="XLA"):
        tf.function(lg.ops.max_norm_noise, jit_compile=True)(tf.ones([2, 2]), path="native")


def test_a_library_that_does_not_load_warns_once(monkeypatch):
    def broken(_):
        raise OSError("wrong ELF class")

    monkeypatch.setattr(tf, "load_op_library", broken)
    _path.kernels.cache_clear()
    g, y = leaky_batch()
    try:
        with pytest.warns(RuntimeWarning, match="wrong ELF class") as caught:
            sent = [lg.ops.sum_kl_noise(g, y) for _ in range(2)]
    finally:
        _path.kernels.cache_clear()
    assert len(caught) == 1
    assert (sent[1].numpy() != g).mean() > 0.99


@pytest.mark.parametrize("rounds", [8, 20])
def test_portable_chacha_equals_the_core(rounds):
    words = np.random.default_rng(0).integers(2**32, size=12, dtype=np.uint32)
    block = _chacha.blocks(tf.constant(words[:8]), tf.constant(words[8:, None]), rounds)
    assert block.numpy().ravel().tolist() == _core.chacha_block(
        words[:8].tolist(), words[8:].tolist(), rounds
    )


@pytest.mark.long
@pytest.mark.parametrize("guard", ["sum-kl", "max-norm", "max-norm-positives"])
def test_both_paths_remember_alike(guard):
    key, settings = tf.constant(range(10), tf.uint32), _sum_kl.SumKLSettings(sum_kl=0.16, noise_floor=64)

    @tf.function(reduce_retracing=True)
    def step(g, y, memory, path):
        if guard == "sum-kl":
            return _sum_kl.guard(g, y, settings, key, memory, path)
        return _max_norm.guard(g, None if guard == "max-norm" else y, None, key, memory, path)

    size = _class_memory.memory_size(16) if guard == "sum-kl" else _max_norm.MEMORY_SIZE
    memory = tf.zeros([size], tf.float64)
    story = [(200, 0, 1), (200, 1, 1), (200, 50, 1), (200, 0, 1e6), (1, 1, 1), (9, 9, 1), (200, 3, np.nan)]
    for seed, (rows, positives, scale) in enumerate([*story, (200, 2, 0), (0, 0, 1), (200, 0, 1e-9)]):
        g, y = leaky_batch(rows, rate=0.05, seed=seed, positives=positives)
        native, portable = (step(g * np.float32(scale), y, memory, p) for p in ("native", "portable"))
        np.testing.assert_allclose(portable.gradients, native.gradients, atol=2e-3 * np.nan_to_num(scale))
        np.testing.assert_allclose(
            portable.memory, native.memory, rtol=1e-3, atol=1e-14 * np.nan_to_num(scale)
        )
        if scale:
            np.testing.assert_allclose(portable.report, native.report, rtol=1e-3)
        if not scale > 0 or not rows:
            np.testing.assert_array_equal(native.memory, memory)
        memory = native.memory


@pytest.mark.parametrize(
    ("mode", "predicted", "heading"),
    [("graph", True, 19), ("graph", False, 19), ("graph", True, 0), ("xla", True, 19)],
)
def test_both_paths_preset_their_noise_alike(mode, predicted, heading):
    def step(g, y, p, key, memory, path="portable"):
        share = tf.constant(2.0, tf.float64)
        return _preset_noise.guard(g, y, p if predicted else None, share, key, memory, path)

    portable = tf.function(step, jit_compile=mode == "xla")
    memory = tf.zeros([_preset_noise.memory_size(heading)], tf.float64)
    for seed, factor in enumerate([1, 1, 1e30, 1, 0, 1e-30, np.nan, 1]):
        g, y = leaky_batch(777, 19, seed=seed)
        g[:300] *= np.float32(factor)
        batch = tf.constant(g / 777), y, np.linspace(0, 0.5, 777, dtype="f"), tf.fill([10], np.uint32(seed))
        native, other = step(*batch, memory, "native"), portable(*batch, memory)
        np.testing.assert_allclose(other.gradients, native.gradients, atol=1e-6)
        np.testing.assert_allclose(other.memory, native.memory, rtol=1e-4, atol=1e-6)
        np.testing.assert_allclose(other.report, native.report, rtol=1e-3)
        assert np.array_equal(native.memory, memory) == np.isnan(factor) == np.isnan(native.gradients).all()
        memory = native.memory


@pytest.mark.long
def test_threads_follow_the_intra_op_setting():
    code = """
import tensorflow as tf
from tf_labelguard.ops import _path
tf.config.threading.set_intra_op_parallelism_threads(7)
print(_path.threads())"""
    assert run_python(code).strip() == "7"
