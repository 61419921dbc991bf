"""A step of the reference model under stock `fit`, as a multiple of the unguarded step."""

import functools
import sys

import numpy as np
from reference_steps import STEPS, compiled, reference_batches
from timing import ratio, take_turns

data, batches = reference_batches()
some = batches.take(STEPS // 4)
models = {guard: compiled(data, guard) for guard in ["none", *(sys.argv[1:] or ["sum-kl", "label-dp"])]}
turns = {
    guard: functools.partial(model.fit, some, verbose=0, shuffle=False) for guard, model in models.items()
}
seconds = take_turns(turns, 15)
for guard, values in seconds.items():
    print(f"{guard}: {np.median(values) / (STEPS // 4) * 1e3:.1f} ms, {ratio(values, seconds['none'])}")
