"""Writes the portable guards' and an extractor's XLA programs, with inputs and TensorFlow's CPU results.

python benchmarks/xla_export.py FOLDER
python benchmarks/xla_run.py FOLDER    # On the machine with the GPU.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from speed import batch

from tf_labelguard import tiprdc
from tf_labelguard.ops import _auc, _class_memory, _max_norm, _sum_kl

FOLDER = Path(sys.argv[1])
RNG = np.random.default_rng(0)


def export(name: str, function: Callable[..., object], *inputs: object) -> None:
    tensors = [*map(tf.convert_to_tensor, inputs)]
    compiled = tf.function(function, jit_compile=True, autograph=False)
    program = compiled.experimental_get_compiler_ir(*tensors)(stage="stablehlo")
    handles = compiled.get_concrete_function(*tensors).captured_inputs
    captured = [tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32) for handle in handles]
    arrays = {f"in{i}": x.numpy() for i, x in enumerate([*tensors, *captured])}
    arrays |= {f"out{i}": x.numpy() for i, x in enumerate(tf.nest.flatten(compiled(*tensors)))}
    (FOLDER / f"{name}.mlir").write_text(program)
    np.savez(FOLDER / f"{name}.npz", **arrays)


def sum_kl(gradients: tf.Tensor, labels: tf.Tensor, key: tf.Tensor, memory: tf.Tensor) -> object:
    settings = _sum_kl.SumKLSettings()
    return _sum_kl.guard(gradients, labels, settings, key, memory, "portable")


def max_norm(gradients: tf.Tensor, key: tf.Tensor, memory: tf.Tensor) -> object:
    return _max_norm.guard(gradients, None, None, key, memory, "portable")


FOLDER.mkdir(exist_ok=True)
key, cold = RNG.integers(2**32, size=10, dtype=np.uint32), np.zeros(_class_memory.memory_size(128))
g, y = batch(4096)
export("sum-kl", sum_kl, g, y, key, cold)
export("sum-kl-float16", sum_kl, tf.cast(g, tf.float16), y, key, cold)
export(
    "sum-kl-no-positive",
    sum_kl,
    *batch(1024, rate=0),
    key,
    sum_kl(g, y, tf.constant(key), tf.constant(cold)).memory,
)
export("sum-kl-nan", sum_kl, np.where(np.arange(1024)[:, None] == 5, np.nan, g[:1024]), y[:1024], key, cold)
export("max-norm", max_norm, g, key, np.zeros(_max_norm.MEMORY_SIZE))
export("norm-auc", lambda g, y: _auc.norm_pairs(g, y, "portable"), RNG.normal(size=(4096, 16)), y)

keras.utils.set_random_seed(0)
release = tiprdc.TIPRDC(*tiprdc.for_tables(100)).release()
x, seeds = RNG.normal(size=(1024, 100)).astype(np.float32), tiprdc.new_seeds(1024)
export("extractor", lambda x, seeds: release({"x": x, "noise_seed": seeds}), x, seeds)
