"""Trains the reference model once per guard and seed."""

import functools
from collections.abc import Callable, Sequence

from tf_labelguard.evaluate._dataset import Task, prepare
from tf_labelguard.evaluate._guard_specs import GuardSpec
from tf_labelguard.evaluate._results import Comparison, Run, Settings, Trial
from tf_labelguard.evaluate._watch import Watch


def compare(
    task: Task,
    guards: Sequence[GuardSpec],
    settings: Settings,
    *,
    source: str,
    synthetic: bool = False,
    on_progress: Callable[[GuardSpec, float], None] = lambda spec, share: None,
) -> Comparison:
    """`on_progress` is told after each step which share of that guard's work the step was."""
    runs = [Run(spec, []) for spec in guards]
    for seed in settings.seeds:
        data = prepare(task, seed, settings.canary_share)
        # Only now, so that bad input is refused before TensorFlow loads.
        from tf_labelguard.evaluate._model import Recipe
        from tf_labelguard.evaluate._training import train

        share = 1 / (len(settings.seeds) * settings.epochs * -(-len(data.train) // settings.batch_size))
        for run in runs:
            watch = Watch(seed=seed, sample_rows=settings.attacked_rows)
            utility = train(
                data,
                run.spec,
                epochs=settings.epochs,
                batch_size=settings.batch_size,
                seed=seed,
                recipe=Recipe(),
                watch=watch,
                on_step=functools.partial(on_progress, run.spec, share),
            )
            leaks = watch.leaks(), watch.leaks(canaries=True)
            run.trials.append(Trial(seed, utility, *leaks, watch.by_epoch, watch.norm_histograms()))
    positives = int(task.labels.sum(dtype=int))
    return Comparison(source, synthetic, task.table.rows, positives, task.partner, task.own, settings, runs)
