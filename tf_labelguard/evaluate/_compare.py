"""Trains a model once for each guard and seed."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard.evaluate._comparison import Comparison
from tf_labelguard.evaluate._plan import MOST_ATTACKED_ROWS, Settings, Task, default_guards, named_guards
from tf_labelguard.evaluate._results import Run
from tf_labelguard.evaluate._table_model import TableModel
from tf_labelguard.guards import GuardSpec
from tf_labelguard.tabular import Table, find_giveaways, read_table
from tf_labelguard.tabular._table import printable


def compare(
    build: Callable[[], Any] | TableModel,
    data: Any,
    *,
    cut: str | Sequence[str] | None = None,
    guards: Sequence[str] | None = None,
    max_leak: float | None = None,
    label: str | None = None,
    positive: str | None = None,
    partner: Sequence[str] | None = None,
    time: str | None = None,
    shadow_inputs: Sequence[str] = (),
    groups: Sequence[str] = (),
    epochs: int = 6,
    batch_size: int = 1024,
    optimizer: Any = "adam",
    seed: int = 0,
    seeds: int = 1,
    canaries: float | None = None,
    sweep: bool = False,
    guard_options: Mapping[str, Any] | None = None,
    all_attacks: bool = True,
    max_rows: int = 2_000_000,
    read_options: Mapping[str, Any] | None = None,
    on_notice: Callable[[str], None] = lambda notice: None,
    on_progress: Callable[[GuardSpec, float], None] | None = None,
) -> Comparison:
    """Trains your model under each guard, attacks the gradients that it sends, and recommends a guard.

    It seeds the global generators of Python, NumPy and TensorFlow, so that each guard gets the same start.

    Args:
        build: Returns a new, uncompiled Keras model with one logit at each call. It may instead return
            `(partner, head)` or a `SplitModel`, and `cut` is then not needed. Or it is a `TableModel`,
            such as `reference.WideAndDeep()`.
        data: `(features, labels)`, where `features` has an array for each input, by name or in order; a
            finite data set of such batches; or a `tabular.Table` or a path, with `label`.
        cut: The layers whose outputs cross, as in `protect`.
        guards: Names such as "label-dp:1", to which "none" and "frozen" are added. By default max-norm,
            sumKL, label DP and pooled labels, at strengths that suit `max_leak`.
        max_leak: The AUC that a recommended guard's leak must stay within.
        label, positive: A table's label column, and which of its values are positive.
        partner: All the features that the partner holds.
        time: A feature by which the latest rows are the test rows.
        shadow_inputs: Our own features that may shape the partner's gradient under label DP.
        groups: Those of the partner's features that may pool labels. By default all of them.
        epochs, batch_size: Of each guard's training.
        optimizer: A Keras optimizer, its name, or a function that returns one.
        seed, seeds: The first seed, and how many to run.
        canaries: The share of training labels to replace by random ones. By default none without
            `max_leak`, and with it as many as the positive rate calls for.
        sweep: Without `guards`, try several strengths that suit the positive rate.
        guard_options: Keywords such as `distance_correlation`, for each guard that takes them.
        all_attacks: False saves time. A guard whose verdict no attack decides then meets few or none.
        max_rows: A larger file is sampled.
        read_options: For `tabular.read_table`, such as `drop`.
        on_notice: Called before training with each note on the file, and each giveaway column.
        on_progress: Called after each step with the guard, and that step's share of the guard's work.

    Example:
        def build():
            ad = keras.Input([], dtype="int64", name="ad")
            return keras.Model(ad, keras.layers.Dense(1)(keras.layers.Embedding(10, 4, name="tower")(ad)))

        ads = np.arange(500) % 10
        data = ({"ad": ads}, ads < 3)
        result = lg.evaluate.compare(build, data, cut="tower", guards=["max-norm"], epochs=1)
        print(result)  # With max_leak=0.75, result.recommended() is the guard to use.
    """
    counts = {"epochs": epochs, "batch_size": batch_size, "seeds": seeds, "max_rows": max_rows}
    for name, value in counts.items():
        _checks.count(name, value)
    all_seeds = tuple(range(_checks.count("seed", seed, least=0), seed + seeds))
    _check_limits(max_leak, canaries)
    named = None if guards is None else named_guards(_names(guards))
    partner = None if partner is None else _names(partner)
    if not isinstance(build, TableModel):
        from tf_labelguard.evaluate._blueprint import UsersModel  # It loads TensorFlow.

        model = UsersModel(build, cut, partner, optimizer)

    source = "Your data"
    if isinstance(data, str | os.PathLike):
        source = printable(os.path.basename(os.path.abspath(data)))
        inputs = None if isinstance(build, TableModel) else model.specs
        data = read_table(data, inputs=inputs, max_rows=max_rows, seed=seed, **(read_options or {}))
    if not isinstance(build, TableModel):
        task = model.task(data, label, positive, time, max_rows)
    elif isinstance(data, Table):
        task = Task.of(data, label, positive=positive, partner=partner, time=time)
    else:
        raise InputError("A TableModel takes a table or a path, with `label` to name its label column.")
    task = task.with_roles(_names(shadow_inputs), _names(groups))
    for each in reversed(all_seeds):  # Too few rows are refused before any training.
        split = task.split(each)

    attacked_rows = min(len(task.labels), MOST_ATTACKED_ROWS)
    settings = Settings(
        epochs, batch_size, all_seeds, canaries or 0.0, max_leak, attacked_rows, all_attacks=all_attacks
    )
    if canaries is None and max_leak is not None:
        settings = settings.with_enough_canaries(len(split.train), split.positive_rate)
    specs = named or default_guards(max_leak, split.positive_rate, sweep=sweep)
    tokens, group_choice = None, None
    if any(spec.needs_groups for spec in specs):
        tokens, group_choice = task.group_tokens(split.train)
        if tokens is None and (named or task.groups):
            raise InputError(f"Pooled labels need a partner's column whose values repeat. {group_choice}")
    elif task.groups:
        raise InputError("`groups` is for pooled labels. Add `guards=pooled`.")
    specs = [spec for spec in specs if tokens is not None or not spec.needs_groups]

    giveaways = find_giveaways(task.table, task.labels, task.columns_of([*task.partner, *task.own]))
    for notice in (*task.table.notes, *giveaways):
        on_notice(str(notice))

    # These load TensorFlow, which bad input need not wait for.
    from tf_labelguard.evaluate._blueprint import table_blueprint
    from tf_labelguard.evaluate._training import Experiment

    by_seed = []
    for each in all_seeds:
        split = task.split(each)
        blueprint = (
            table_blueprint(build, task, split) if isinstance(build, TableModel) else model.blueprint(task)
        )
        experiment = Experiment(task, blueprint, settings, each, tokens, guard_options, on_progress)
        by_seed.append(experiment.trials(specs, split))
    runs = [Run(spec, [trials[spec] for trials in by_seed]) for spec in specs]
    return Comparison(source, task, settings, runs, giveaways, group_choice)


def _names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _check_limits(max_leak: float | None, canaries: float | None) -> None:
    if max_leak is not None and not 0.5 <= max_leak <= 1:
        raise InputError(f"`max_leak` must be an AUC from 0.5 to 1, but is {max_leak!r}.")
    if canaries is not None and not 0 <= canaries <= 0.5:
        raise InputError(f"`canaries` must be a share from 0 to 0.5, but is {canaries!r}.")
    if max_leak is not None and canaries == 0:
        raise InputError("`max_leak` is judged on canaries. Give `canaries` above 0, or leave it out.")
