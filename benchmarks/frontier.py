"""Every guard's AUC and leak over 3 seeds: `frontier.py movielens|bank|generated [FOLDER]`.

FOLDER gets the result as JSON, the HTML report and its main plot.
"""

import sys
from pathlib import Path

import public_data

from tf_labelguard._files import write_json, write_text
from tf_labelguard.evaluate import _plots, _report
from tf_labelguard.evaluate._comparison import compare
from tf_labelguard.evaluate._guard_specs import parse_guard
from tf_labelguard.evaluate._results import Settings

GUARDS = ["none", "frozen", "max-norm", "sum-kl-paper:0.16", "isotropic:250", "sum-kl:0.16", "sum-kl:0.04"]
GUARDS += ["label-dp:0.4", "label-dp:1", "label-dp:2"]

name = sys.argv[1]
epochs, batch_size = (2, 8192) if name == "generated" else (6, 1024)
settings = Settings(epochs, batch_size, (0, 1, 2), canary_share=0.1, max_leak=0.75, attacked_rows=40_000)
result = compare(getattr(public_data, name)(), [*map(parse_guard, GUARDS)], settings, source=name)
for run in result.runs:
    gain, canary, true = result.gain_kept(run), run.worst(canaries=True), run.worst()
    cells = [run.spec.text, run.utility("test_auc").text(), gain.text(".0%") if gain else "-"]
    cells += [f"{worst[1].text('.2f')} ({worst[0]})" if worst else "-" for worst in (canary, true)]
    print("|", " | ".join([*cells, f"{run.leaks(canaries=True)['informed'].mean:.2f}"]), "|")
print(result.verdict())
for folder in map(Path, sys.argv[2:]):
    write_json(folder / f"{name}.json", result.document())
    write_text(folder / f"{name}.html", _report.render(result))
    write_text(folder / f"{name}.svg", _plots.frontier(result))
