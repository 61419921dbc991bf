"""Leak on canaries in one epoch, for each cut width and noise floor. It reads no test figure."""

import sys

import public_data
from markdown_table import print_header, print_row

from tf_labelguard import guards
from tf_labelguard.evaluate._blueprint import table_blueprint
from tf_labelguard.evaluate._canaries import CanaryPlan, with_canaries
from tf_labelguard.evaluate._results import Settings
from tf_labelguard.evaluate._training import train
from tf_labelguard.evaluate._watch import Watch
from tf_labelguard.reference import Recipe, WideAndDeep

SETTINGS = Settings(epochs=1, batch_size=1024, seeds=(0,))
ATTACKS = ["residual", "probe", "informed"]

print_header("Data", "Cut width", "`noise_floor`", *(f"`{name}`" for name in ATTACKS))
for name in sys.argv[1:] or ("bank",):
    task = getattr(public_data, name)()
    split = with_canaries(task.split(0), CanaryPlan(0.2), 0)
    for width in (32, 512):
        for floor in (0, 64, None):
            watch = Watch(split, SETTINGS, 0, ATTACKS)
            blueprint = table_blueprint(WideAndDeep(Recipe(width=width - 1)), task, split)
            options = {"watch": watch, "guard_options": {"noise_floor": floor}}
            train(blueprint, split, guards.parse("sum-kl"), SETTINGS, 0, **options)
            leaks = (f"{watch.leaks(canaries=True)[attack].auc:.2f}" for attack in ATTACKS)
            print_row(name, width, "Default" if floor is None else floor, *leaks)
