"""Runs the programs of xla_export.py through JAX on its default device, and compares them with the CPU."""

import sys
import timeit
from pathlib import Path

import jax
import numpy as np
from jax.extend import backend

jax.config.update("jax_enable_x64", True)
device = jax.devices()[0]
print(device.device_kind, "JAX", jax.__version__)
for path in sorted(Path(sys.argv[1]).glob("*.mlir")):
    arrays = np.load(path.with_suffix(".npz"))
    inputs = [jax.device_put(arrays[name], device) for name in arrays if name.startswith("in")]
    program = backend.get_backend().compile_and_load(
        path.read_text(), [device], backend.get_compile_options(1, 1)
    )
    errors = []
    for index, output in enumerate(program.execute(inputs)):
        got, wanted = np.asarray(output, np.float64), arrays[f"out{index}"].astype(np.float64)
        if not np.array_equal(np.isnan(got), np.isnan(wanted)):
            sys.exit(f"{path.stem}: output {index} is NaN in other places")
        got, wanted = np.nan_to_num(got), np.nan_to_num(wanted)
        errors.append(f"{np.abs(got - wanted).max() / (np.abs(wanted).max() or 1):.1e}")
    seconds = timeit.repeat(
        lambda p=program, x=inputs: jax.block_until_ready(p.execute(x)), number=1, repeat=50
    )
    print(f"{path.stem}: largest error over largest value", *errors, f"in {np.median(seconds) * 1e3:.2f} ms")
