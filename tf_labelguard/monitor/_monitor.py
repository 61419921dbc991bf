"""The monitor: when to sample, and whom to tell."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import keras
import numpy as np

from tf_labelguard._base import _checks, _compat
from tf_labelguard.attacks import ATTACKS, GRADIENT_ATTACKS, AttackSuite
from tf_labelguard.attacks._attack import ScoreFunction
from tf_labelguard.attacks._catalogue import ACCUMULATED_ATTACKS, INFORMED_ATTACKS
from tf_labelguard.attacks._history import Window
from tf_labelguard.guards._guard import Guard
from tf_labelguard.guards._step_parts import Crossing
from tf_labelguard.monitor._budget import Breach, Budget, LeakBudgetExceeded
from tf_labelguard.monitor._cut import CRAFTED, Cut
from tf_labelguard.monitor._report import Report, worst_of
from tf_labelguard.monitor._schedule import Schedule

_LEAST_PER_CLASS = 100
_ALWAYS = ("norm", "embedding")
_OFFLINE = (*ACCUMULATED_ATTACKS, *INFORMED_ATTACKS)
_LOOKS_CRAFTED = (
    "The partner's embeddings look crafted: in {report.crafted_batches:,} of {report.batches:,} batches "
    "a few rows lie far from all the others, so their gradients may stand out. leak_auc/crafted scores "
    "those rows. Ask the partner why. A guard with a proof holds against this."
)
_Logs = dict[str, float] | None
_Self = TypeVar("_Self", bound="Monitor")


class Monitor:
    """All that `LeakageMonitor` does in either Keras. A subclass also derives from its `Callback`."""

    model: Any
    params: dict[str, Any] | None

    def __init__(
        self,
        *,
        every: int = 100,
        attacks: Sequence[str] = GRADIENT_ATTACKS,
        custom: Mapping[str, ScoreFunction] | None = None,
        window: int = 8192,
        budget: float | Mapping[str, float] | None = None,
        budget_attacks: Sequence[str] | None = None,
        patience: int = 2,
        on_breach: str | Callable[[Breach], Any] = "warn",
        sinks: Sequence[Callable[[Report], Any]] = (),
    ) -> None:
        super().__init__()
        self._schedule = Schedule(_checks.count("every", every))
        AttackSuite(attacks, custom=custom)  # Checks the names.
        self._attacks, self._custom = list(dict.fromkeys([*attacks, *_ALWAYS])), dict(custom or {})
        if offline := [name for name in attacks if name in _OFFLINE]:
            raise ValueError(
                f"The monitor cannot run {offline[0]}. Use `labelguard evaluate` or `audit gradients`."
            )

        running = [*self._attacks, CRAFTED, *self._custom]
        if budget_attacks is None:
            budget_attacks = [name for name in running if name in GRADIENT_ATTACKS or name not in ATTACKS]
        if not budget_attacks or not set(budget_attacks) <= set(running):
            raise ValueError(f"budget_attacks must name some of the attacks that run: {', '.join(running)}.")
        if not callable(on_breach):
            _checks.choice("on_breach", on_breach, ("warn", "stop"))
        if budget is None and on_breach != "warn":
            raise ValueError("on_breach does nothing without a budget. Give one, such as budget=0.7.")
        self._on_breach, patience = on_breach, _checks.count("patience", patience)
        self._budget = None if budget is None else Budget(budget, budget_attacks, patience)
        self._window = Window(_checks.count("window", window), _LEAST_PER_CLASS)
        if self._budget:
            self._window = self._budget.widened(self._window)

        if callable(sinks) or not all(map(callable, sinks)):
            raise ValueError("sinks must be a list of functions, such as [lg.monitor.JsonLinesSink(path)].")
        self._sinks, self._failing = list(sinks), set[int]()
        self._observers: dict[Guard, Callable[[Crossing], None]] = {}
        self._cuts: dict[tuple[Guard, int], Cut] = {}
        self._steps = self._steps_before_epoch = 0
        self.report: Report | None = None
        self.breach: Breach | None = None

    @property
    def steered_by_labels(self) -> bool:
        """Whether true labels decide when training ends, which a guard with a proof refuses."""
        return self._on_breach == "stop"

    @property
    def _must_stop(self) -> bool:
        return self.breach is not None and self._on_breach == "stop"

    def _guards_in(self, layer: Any) -> list[Guard]:
        raise NotImplementedError

    def attach(self: _Self, layer: Any) -> _Self:
        """Watches a guard, or each guard in a model. In a custom loop, call it before the first step."""
        guards = self._guards_in(layer)
        if not guards:
            raise ValueError("LeakageMonitor found no cut. Put a guard there, or LeakageTap() to only watch.")
        if self.steered_by_labels and any(guard.has_proof for guard in guards):
            raise ValueError(
                'With on_breach="stop", true labels decide when training ends, which a proof does not allow. '
                'Use "warn". max_epsilon stops such a guard before it spends too much.'
            )
        for guard in guards:
            if self._budget and not (guard.has_proof and guard.enabled) and not self._steps:
                self._schedule.watch_closely(0, np.zeros(2, np.int64))
            if guard not in self._observers:
                self._observers[guard] = functools.partial(self._record, guard)
                guard.add_observer(self._observers[guard])
        return self

    def detach(self) -> None:
        """Stops watching. A function traced meanwhile keeps counting until it is traced again."""
        while self._observers:
            guard, observer = self._observers.popitem()
            guard.remove_observer(observer)

    def step(self) -> Report | None:
        """Call after each step of a custom loop, outside `tf.function`. Returns a report when one is due."""
        report = self._advance(self._steps + 1)
        if self._must_stop:
            raise LeakBudgetExceeded(str(self.breach))
        return report

    def flush(self) -> Report | None:
        """Reports on the steps since the last report, as at the end of a custom loop. Returns the latest."""
        if self._steps > self._schedule.reported_at:
            self._sample()
            self._publish()
        return self.report

    def on_train_begin(self, logs: _Logs = None) -> None:
        self.attach(self.model)
        self.breach = None
        self.model.make_train_function(force=True)

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self._steps_before_epoch = self._steps

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        if report := self._advance(self._steps_before_epoch + batch + 1):
            self._after_report(report, logs)
        elif batch + 2 == (self.params or {}).get("steps"):
            self._sample()  # The epoch's last batch, which its report attacks, may hold only a few rows.

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        if not self._must_stop:
            self.flush()
        if self.report:
            self._after_report(self.report, logs)

    def on_train_end(self, logs: _Logs = None) -> None:
        self.detach()
        self.model.train_function = None

    def _after_report(self, report: Report, logs: _Logs) -> None:
        if logs is not None:
            logs.update(report.scalars())
        if self._must_stop:
            self.model.stop_training = True

    def _record(self, guard: Guard, crossing: Crossing) -> None:
        if (guard, crossing.use) not in self._cuts:
            self._cuts[guard, crossing.use] = Cut(guard, self._attacks, self._custom, self._window)
        self._cuts[guard, crossing.use].record(crossing)

    def _advance(self, steps: int) -> Report | None:
        """Samples and reports, if either is due after this many steps."""
        self._steps = steps
        if not self._schedule.wants_sample(steps):
            return None
        self._sample()
        has_enough_rows = all(cut.rows_since_report >= cut.rows_wanted for cut in self._cuts.values())
        return self._publish() if self._schedule.wants_report(steps, has_enough_rows) else None

    def _sample(self) -> None:
        if not self._cuts:
            raise RuntimeError(
                "LeakageMonitor has seen no gradient cross the cut. Call attach() before the training step "
                "is first traced, and differentiate with respect to the guard's input or a weight below it."
            )
        for cut in self._cuts.values():
            cut.sample()

    def _publish(self) -> Report:
        """Reads every cut, judges the budget, and tells the sinks and the user."""
        reports = {cut: cut.read(self._steps) for cut in self._cuts.values()}
        report, before = worst_of([*reports.values()]), self.breach
        if self._budget:
            self.breach = self._budget.check(reports)
            report = replace(report, budget=self._budget.limits.get("auc"), over_budget=bool(self.breach))
        crafted_before = self.report.crafted_batches if self.report else 0
        newly_crafted = report.crafted_batches > crafted_before and not report.includes_features
        self._plan_next_report(newly_crafted=newly_crafted)
        self.report = report
        for index, sink in enumerate(self._sinks):
            self._deliver(index, sink, report)
        if newly_crafted and not crafted_before:
            warnings.warn(_LOOKS_CRAFTED.format(report=report), RuntimeWarning, stacklevel=2)
        if self.breach and not before:
            if callable(self._on_breach):
                self._on_breach(self.breach)
            else:
                ending = " Training stops." if self._on_breach == "stop" else ""
                warnings.warn(f"{self.breach}{ending}", RuntimeWarning, stacklevel=2)
        return report

    def _plan_next_report(self, *, newly_crafted: bool) -> None:
        rows_by_class = np.min([cut.sampled_by_class for cut in self._cuts.values()], axis=0)
        undecided = None if self.breach else self._budget
        confirming = undecided is not None and bool(undecided.streaks)
        self._schedule.reported(self._steps, rows_by_class, breached=bool(self.breach), confirming=confirming)
        if undecided and (undecided.is_doubtful or newly_crafted):
            self._schedule.watch_closely(self._steps, rows_by_class)

    def _deliver(self, index: int, sink: Callable[[Report], Any], report: Report) -> None:
        try:
            sink(report)
            self._failing.discard(index)
        except Exception as error:
            if index not in self._failing:
                self._failing.add(index)
                name = getattr(sink, "__name__", type(sink).__name__)
                message = f"The sink {name} failed: {error}. Training goes on, and each report tries again."
                warnings.warn(message, RuntimeWarning, stacklevel=2)


class LeakageMonitor(Monitor, keras.callbacks.Callback):
    """Plays the partner while a model trains, and logs `leak_auc/<attack>`.

    The norm attack is scored exactly at every step, inside the graph. The other attacks run on a sample.
    Every step's embeddings are checked for signs of crafting, which give a warning.
    The model needs a guard or a `LeakageTap` at its cut, and labels must reach that layer.

    Args:
        every: Steps between reports. The first few come sooner, to catch a bad run early.
        attacks: Names from `lg.attacks.ATTACKS`. `norm` and `embedding` are always added.
        custom: Further attacks by name: `fn(gradients, embeddings)` returns one score per row.
        window: Figures pool this many recent rows, and more until each class has 100. A budget that
            could not be shown broken in so few rows widens it.
        budget: The highest acceptable leak AUC, or a limit for each of some fields of `Leak`, as in
            `{"auc": 0.7, "tpr_at_1pct_fpr": 0.1}`. The first rows of a run are then all attacked. A guard
            with a proof is judged by that proof and its account, and never by the attacks.
        budget_attacks: The attacks that the budget applies to: by default norm, direction, spectral,
            residual, crafted and the custom ones.
        patience: How many reports in a row must be above the budget, beyond sampling error.
        on_breach: "warn", "stop", or a function that takes a `Breach`. A guard with a proof
            does not allow "stop".
        sinks: Functions that take each `Report`, such as `lg.monitor.JsonLinesSink(path)`. One that fails
            gives a warning, and training goes on.

    Attributes:
        report: The latest `Report`, or None.
        breach: The `Breach` in the latest report, or None.

    Example:
        partner, head = keras.layers.Dense(8, "relu"), keras.layers.Dense(1)
        model = keras.Sequential([keras.Input([4]), partner, lg.LeakageTap(), head])
        model.compile("adam", lg.with_labels(keras.losses.BinaryCrossentropy(from_logits=True)))
        x = np.random.default_rng(0).normal(size=(512, 4))
        model.fit(x, x[:, 0] > 1, batch_size=256, callbacks=[monitor := lg.LeakageMonitor()])
        print(monitor.report.leaks["spectral"].auc)
    """

    def set_model(self, model: keras.Model) -> None:
        _checks.not_keras_2(**{"The model of lg.LeakageMonitor": model})
        super().set_model(model)

    def _guards_in(self, layer: keras.layers.Layer) -> list[Guard]:
        _checks.not_keras_2(**{"The model of lg.LeakageMonitor": layer})
        return [part for part in _compat.all_layers(layer) if isinstance(part, Guard)]
