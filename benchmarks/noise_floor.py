"""Leak on canaries in one epoch, for each cut width and noise floor. It reads no test figure."""

import sys

import public_data

from tf_labelguard.evaluate._dataset import prepare
from tf_labelguard.evaluate._guard_specs import parse_guard
from tf_labelguard.evaluate._model import Recipe
from tf_labelguard.evaluate._training import train
from tf_labelguard.evaluate._watch import Watch

for name in sys.argv[1:] or ("bank", "movielens"):
    data = prepare(getattr(public_data, name)(), seed=0, canary_share=0.2)
    for width in (8, 32, 128, 512):
        for floor in sorted({0, 16, 64, max(width, 64), max(2 * width, 64)}):
            watch = Watch(["residual", "probe", "informed"])
            recipe = Recipe(width=width - 1, noise_floor=floor)  # The wide part adds one column.
            options = {"epochs": 1, "batch_size": 1024, "seed": 0}
            utility = train(data, parse_guard("sum-kl"), **options, recipe=recipe, watch=watch)
            leaks = " ".join(f"{n} {leak.auc:.2f}" for n, leak in watch.leaks(canaries=True).items())
            print(f"{name} width {width} floor {floor:g}: {leaks} validation {utility.validation_auc:.3f}")
