"""Every guard's AUC and leak over 3 seeds: `frontier.py movielens|bank|rare [FOLDER]`.

FOLDER gets the result as JSON, the HTML report and its main plot.
"""

import sys
from pathlib import Path

import public_data

from tf_labelguard._files import write_json, write_text
from tf_labelguard.evaluate import _plots, internal
from tf_labelguard.reference import WideAndDeep

COMMON = [
    "max-norm",
    "sum-kl-paper:0.16",
    "sum-kl:0.16",
    "sum-kl:0.04",
    "label-dp:0.4",
    "label-dp:1",
    "label-dp:2",
]
GUARDS = {
    "movielens": COMMON,
    "bank": ["max-norm", "sum-kl:0.16", "label-dp:1"],
    "rare": ["max-norm", "sum-kl:0.16", "label-dp:1", "label-dp:4"],
}

name = sys.argv[1]
task = getattr(public_data, name)()
epochs, batch_size = (2, 4096) if name == "rare" else (6, 1024)
wanted = internal.Settings(epochs, batch_size, (0, 1, 2), max_leak=0.75, attacked_rows=40_000)
specs = internal.parse_guards(["none", "frozen", *GUARDS[name]])
result = internal.run_comparison(WideAndDeep(), task, specs, internal.plan(task, wanted, None), source=name)
for folder in map(Path, sys.argv[2:]):
    write_json(folder / f"{name}.json", result.document())
    write_text(folder / f"{name}.html", result.html())
    write_text(folder / f"{name}.svg", _plots.frontier(result))
print(result.description(), *result.tables(details=True), result.verdict(), sep="\n\n")
