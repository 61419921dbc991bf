"""Default sumKL against a partner who shapes the batch, on both paths."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit
from support import folded_auc, leaky_batch

import tf_labelguard as lg
from tf_labelguard.attacks import crafted_leak, leak_report
from tf_labelguard.ops import _sum_kl

WIDTH = 32
UNHARDENED = 64  # The multiple of the class variance that the default has at this width.


def guard_function(path, floor=None, **settings):
    layer = lg.SumKLNoise(noise_floor=floor, path=path, seed=0, **settings)

    @tf.function(input_signature=[tf.TensorSpec([None, WIDTH]), tf.TensorSpec([None])])
    def send(gradients, labels):
        with tf.GradientTape() as tape:
            tape.watch(gradients)
            outputs = layer(gradients, labels=labels)
        return tape.gradient(outputs, gradients, gradients)

    return lambda gradients, labels: send(np.float32(gradients), np.float32(labels)).numpy()


def relu_head(guard):
    """A fixed head whose units are nearly all in one state for honest embeddings."""
    rng = np.random.default_rng(1)
    first, second = rng.normal(size=(WIDTH, 64)) / WIDTH**0.5, rng.normal(size=64) / 8

    def send(embeddings, labels):
        hidden = np.maximum(embeddings @ first, 0)
        jacobian = ((hidden > 0) * second) @ first.T
        return guard((expit(hidden @ second) - labels)[:, None] * jacobian, labels)

    return send


@pytest.mark.long
@pytest.mark.parametrize("attack", ["constant_vectors", "large_vector"])
def test_crafted_embeddings_beat_a_given_floor_and_not_the_default(path, attack):
    rng = np.random.default_rng(0)
    centre = rng.normal(size=WIDTH)
    batches = [(centre + 0.1 * rng.normal(size=(2048, WIDTH)), rng.random(2048) < 0.2) for _ in range(40)]
    assert crafted_leak(attack, relu_head(guard_function(path, UNHARDENED)), batches).auc > 0.9
    assert crafted_leak(attack, relu_head(guard_function(path)), batches).auc < 0.72


@pytest.mark.parametrize("others", [1, 1e-6, 0])
@pytest.mark.parametrize("settings", [{}, {"power_scale": 6.25}], ids=["target", "power"])
def test_rows_of_any_size_are_hidden_from_one_who_knows_their_line(path, others, settings):
    rng, guard, scores, truth = np.random.default_rng(0), guard_function(path, **settings), [], []
    common, special = np.linalg.qr(rng.normal(size=(WIDTH, 2)))[0].T
    targets = np.arange(1024) < 100
    for _ in range(20):
        labels = rng.random(1024) < 0.3
        jacobian = np.where(targets[:, None], 50 * special, others * common)
        scores.extend(guard((0.5 - labels)[:, None] * jacobian, labels)[targets] @ special)
        truth.extend(labels[targets])
    assert folded_auc(truth, scores) < 0.72


@pytest.mark.parametrize("rate", [0.2, 0.002])
@pytest.mark.parametrize("label", [0, 1])
def test_one_huge_row_shows_neither_in_its_length_nor_in_the_noise_level(path, rate, label):
    guard, ranks, levels = guard_function(path), [], {False: [], True: []}
    for step in range(120):
        g, y = leaky_batch(width=WIDTH, rate=rate, seed=step)
        y[0], is_huge = label, step >= 20 and step % 4 == 0
        g[0] = 1e6 * np.random.default_rng(step).normal(size=WIDTH) if is_huge else g[y == label][-1]
        lengths = np.linalg.norm(guard(g, y), axis=1)
        levels[is_huge].append(np.median(lengths))
        if is_huge:
            ranks.append(np.mean(lengths < lengths[0]))
    assert abs(np.mean(ranks) - 0.5) < 0.2
    assert np.median(levels[True]) < (1.2 if rate > 0.1 else 3) * np.median(levels[False])


@pytest.mark.parametrize("unweighted_share", [0, 0.8])
def test_an_honest_batch_keeps_each_classs_mean(path, unweighted_share):
    g, y = leaky_batch(400_000, 4)
    g[: int(unweighted_share * len(g))] = 0
    sent = lg.ops.sum_kl_noise(g, y, seed=0, path=path).numpy()
    for label in (0, 1):
        mean = g[y == label].mean(axis=0)
        error = np.linalg.norm(sent[y == label].mean(axis=0) - mean) / np.linalg.norm(mean)
        assert error < (0.7 if unweighted_share else 0.05)


def test_a_given_floor_clips_nothing(path):
    g, y = leaky_batch()
    g[0] *= 1000
    sent = lg.ops.sum_kl_noise(g, y, sum_kl=1e9, noise_floor=0, seed=0, path=path)
    np.testing.assert_allclose(sent, g, atol=1e-2)


@pytest.mark.long
@pytest.mark.parametrize("jit", [False, True])
def test_both_paths_clip_alike(jit):
    key, settings = tf.constant(range(10), tf.uint32), _sum_kl.SumKLSettings()
    specs = [tf.TensorSpec([None, 16]), tf.TensorSpec([None])]
    portable = tf.function(
        lambda g, y: _sum_kl.guard(g, y, settings, key, None, "portable"), specs, jit_compile=jit
    )
    for seed, (positives, factor) in enumerate([(60, 1e30), (61, 10), (3, 1e4), (2, 0), (290, 9)]):
        g, y = leaky_batch(300, seed=seed, positives=positives)
        g[y.argmax()] *= np.float32(factor)
        g[5:9] = 0
        native = _sum_kl.guard(tf.constant(g), tf.constant(y), settings, key, None, "native")
        for ours, theirs in zip(portable(g, y), native, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=5e-3)


def test_the_informed_attacker_learns_the_clip():
    rng = np.random.default_rng(0)
    labels, sizes = rng.random(20_000) < 0.3, rng.choice([0.3, 3], 20_000)
    jacobian = sizes[:, None] * rng.normal(size=(20_000, 16)) / 4 + np.eye(16)[0]
    candidates = {"if_negative": 0.1 * jacobian, "if_positive": -0.9 * jacobian}
    clipped = [
        c * np.minimum(1, 0.5 / np.linalg.norm(c[:, 1:], axis=1))[:, None] for c in candidates.values()
    ]
    for row, whole in zip(clipped, candidates.values(), strict=True):
        row[:, 0] = whole[:, 0]
    deviations = np.array([4] + 15 * [1])
    sent = np.where(labels[:, None], clipped[1], clipped[0]) + deviations * rng.normal(size=jacobian.shape)
    exact = np.subtract(*(np.sum(((sent - row) / deviations) ** 2, axis=1) for row in clipped))
    report = leak_report(sent, labels, **candidates, attacks=["informed"], batch_size=2000)
    assert report["informed"] == pytest.approx(folded_auc(labels, exact), abs=0.01)
