"""Every guard's AUC and leak: `frontier.py movielens|bank|rare [FOLDER]`.

FOLDER gets the result as JSON, the HTML report and its main plot.
"""

import sys
from pathlib import Path

import public_data
from markdown_table import print_header, print_row

from tf_labelguard._base._files import write_json, write_text
from tf_labelguard.evaluate import _plots
from tf_labelguard.evaluate._compare import parse_guards, plan, run_comparison
from tf_labelguard.evaluate._data import with_roles
from tf_labelguard.evaluate._results import Settings
from tf_labelguard.reference import WideAndDeep

MEASURED = ["none", "frozen", "max-norm", "sum-kl:0.16"]
# The further guards, the groups for pooled labels, the epochs and the batch size.
PLANS = {
    "movielens": (
        ["sum-kl-paper:0.16", "label-dp:1", "label-dp:2", "pooled:0.758"],
        ["userId", "movieId"],
        6,
        1024,
    ),
    "bank": (["label-dp:1"], [], 6, 1024),
    "rare": (["label-dp:1", "label-dp:4", "pooled:0.758"], ["campaign", "site"], 2, 2048),
}

name = sys.argv[1]
further, groups, epochs, batch_size = PLANS[name]
task = with_roles(getattr(public_data, name)(), (), groups)
wanted = Settings(epochs, batch_size, (0,), max_leak=0.75, attacked_rows=30_000)
specs = parse_guards([*MEASURED, *further])
result = run_comparison(WideAndDeep(), task, specs, plan(task, wanted, None), source=name)
for folder in map(Path, sys.argv[2:]):
    write_json(folder / f"{name}.json", result.document())
    write_text(folder / f"{name}.html", result.html())
    write_text(folder / f"{name}.svg", _plots.frontier(result))
print(result.description(), result.verdict(), sep="\n\n")

leak_titles = "Bound", "Canaries", "Without the head", "True labels"
print_header("Guard", "Test AUC", "Shareable", "Gain kept", "Calibration", *leak_titles)
for run in result.runs:
    shareable, gain, judgement = run.shareable_auc(), result.gain_kept(run), result.judgement(run)
    worst = run.worst(canaries=True), run.worst(canaries=True, informed=False), run.worst()
    print_row(
        f"`{run.spec.text}`",
        run.utility("test_auc").text(),
        shareable.text() if shareable else "",
        gain.text(".0%") if gain else "",
        run.utility("calibration").text(".2f"),
        f"{judgement.bound:.3f}{', proven' * judgement.proven}",
        *(figure.text(".2f") for _, figure in worst),
    )
