"""Whether the advice holds over 20 generated logs with 0.2% positives, at a limit of 0.75."""

from collections import Counter

import numpy as np
import public_data
from markdown_table import print_header, print_row

import tf_labelguard as lg
from tf_labelguard.evaluate._compare import parse_guards, plan, run_comparison
from tf_labelguard.evaluate._results import Settings

GUARDS = ["label-dp:1", "max-norm"]

results = []
for seed in range(20):
    task = public_data.conversions(40_000, seed)
    settings = plan(task, Settings(1, 1024, (seed,), max_leak=0.75, attacked_rows=4000), None)
    specs = parse_guards(GUARDS)
    results.append(run_comparison(lg.reference.WideAndDeep(), task, specs, settings, source=""))
    print(results[-1], flush=True)

recommended = Counter(best.spec.text for result in results if (best := result.recommended()))
print_header("Guard", "Recommended", "Judged", "Strongest attack on canaries", "Calibration", "Its range")
for guard in GUARDS:
    runs = [result.named(guard) for result in results]
    statuses = Counter(result.judgement(run).status for result, run in zip(results, runs, strict=True))
    # One attack's mean over all the logs is close to its true figure.
    pooled = lg.evaluate.Run(runs[0].spec, [run.trials[0] for run in runs])
    _, leak = pooled.worst(canaries=True)
    calibrations = [run.utility("calibration").mean for run in runs]
    print_row(
        f"`{guard}`",
        recommended[guard],
        ", ".join(f"{status} {count}" for status, count in statuses.items()),
        leak.text(".2f"),
        pooled.utility("calibration").text(".2f"),
        f"{np.min(calibrations):.2f} to {np.max(calibrations):.2f}",
    )
