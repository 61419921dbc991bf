"""A guard without a proof says at run time what it lets through."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from split import click_data, fit, split_model

import tf_labelguard as lg
from tf_labelguard.guards._yardsticks import SendZeros
from tf_labelguard.ops._known_leaks import announce_leaks

X, Y = click_data()
LOSS = keras.losses.BinaryCrossentropy(from_logits=True)


@pytest.fixture
def notices(caplog):
    announce_leaks.cache_clear()
    return lambda: [each.getMessage() for each in caplog.records if each.name == "tf_labelguard.limits"]


@pytest.mark.parametrize(
    ("make", "leak"),
    [
        (lg.SumKLNoise, "noise level"),
        (lambda: lg.SumKLNoise(noise_floor=64), "crafts embeddings"),
        (lambda: lg.SumKLNoise(noise_floor=0), "residual attack"),
        (lg.MaxNormAlignment, "only the norm attack"),
    ],
)
def test_a_layer_names_its_leak_once_and_only_when_it_trains(make, leak, notices):
    guard = make()
    model = split_model(guard)
    model(X)
    assert notices() == []
    fit(model, X, Y)
    fit(split_model(make()), X, Y)
    (notice,) = notices()
    assert leak in notice and "averages away" in notice and "label-dp" in notice
    assert leak in str(guard.privacy_statement())


@pytest.mark.parametrize(("guard", "count"), [("sum-kl:0.16", 1), ("max-norm", 1), ("label-dp:1", 0)])
@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_a_protected_model_gives_the_notice_unless_it_has_a_proof(guard, count, jit_compile, notices):
    x = keras.Input([8])
    model = keras.Model(x, keras.layers.Dense(1)(keras.layers.Dense(8, name="cut")(x)))
    model = lg.protect(model, cut="cut", guard=guard)
    model.compile("adam", LOSS, jit_compile=jit_compile)
    fit(model, X, Y)
    assert len(notices()) == count


def test_an_experiment_a_disabled_guard_or_one_that_sends_zeros_gives_no_notice(notices):
    for guard in (lg.SumKLNoise(seed=0), lg.SumKLNoise(enabled=False), SendZeros()):
        fit(split_model(guard), X, Y)
    assert notices() == []


def test_the_functions_reach_the_terminal_of_a_program_that_set_up_no_logging():
    program = """
import warnings, numpy as np, tf_labelguard as lg
sum_kl, max_norm = lg.ops.sum_kl_noise, lg.ops.max_norm_noise
warnings.simplefilter("error")
for _ in range(2):
    sum_kl(np.eye(4), [0, 0, 1, 1])
    max_norm(np.eye(4))
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert printed.stderr.count("noise level") == printed.stderr.count("only the norm attack") == 1


@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_debiased_loss_says_when_it_cannot_check_its_labels(jit_compile, notices):
    loss = lg.DebiasedCrossentropy(epsilon=1, from_logits=True)

    @tf.function(jit_compile=jit_compile)
    def step(labels, logits):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            value = loss(labels, logits)
        return tape.gradient(value, logits)

    step(np.float32(np.arange(64) % 2)[:, None], tf.zeros([64, 1]))
    assert ["cannot check" in notice for notice in notices()] == [True] * jit_compile
