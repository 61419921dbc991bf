"""The monitor: when to sample, and whom to tell."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras

from tf_labelguard import _checks
from tf_labelguard.attacks import GRADIENT_ATTACKS, AttackSuite
from tf_labelguard.attacks.internal import ACCUMULATED_ATTACKS, INFORMED_ATTACKS
from tf_labelguard.layers.internal import Crossing, Guard
from tf_labelguard.monitor._budget import Breach, Budget, LeakBudgetExceeded
from tf_labelguard.monitor._cut import Cut
from tf_labelguard.monitor._report import Report, worst_of

_ALWAYS = ("norm", "embedding")
_OFFLINE = (*ACCUMULATED_ATTACKS, *INFORMED_ATTACKS)


class LeakageMonitor(keras.callbacks.Callback):
    """Plays the partner while a model trains, and logs `leak_auc/<attack>`.

    The norm attack is scored exactly at every step, inside the graph. The other attacks run on a sample.
    The model needs a guard or a `LeakageTap` at its cut, and labels must reach that layer.

    Args:
        every: Steps between reports. The first few come sooner, to catch a bad run early.
        attacks: Names from `lg.attacks.ATTACKS`. `norm` and `embedding` are always added.
        custom: Further attacks by name: `fn(gradients, embeddings)` returns one score per row.
        window: Figures pool this many recent rows, and more until each class has 100.
        budget: The highest acceptable leak AUC.
        budget_attacks: The attacks that the budget applies to: by default norm, direction, spectral,
            residual and the custom ones.
        patience: How many reports in a row must be above the budget, beyond sampling error.
        on_breach: "warn", "stop", or a function that takes a `Breach`. `LabelDP` does not allow "stop".
        sinks: Functions that take each `Report`, such as `lg.monitor.JsonLinesSink(path)`. One that fails
            gives a warning, and training goes on.

    Attributes:
        report: The latest `Report`, or None.
        breach: The `Breach` in the latest report, or None.

    Example:
        model.fit(x, y, callbacks=[lg.LeakageMonitor(budget=0.7, on_breach="stop")])
    """

    def __init__(
        self,
        *,
        every: int = 100,
        attacks: Sequence[str] = GRADIENT_ATTACKS,
        custom: Mapping[str, Callable[..., Any]] | None = None,
        window: int = 8192,
        budget: float | None = None,
        budget_attacks: Sequence[str] | None = None,
        patience: int = 2,
        on_breach: str | Callable[[Breach], Any] = "warn",
        sinks: Sequence[Callable[[Report], Any]] = (),
    ) -> None:
        super().__init__()
        self._every, self._window = _checks.count("every", every), _checks.count("window", window)
        AttackSuite(attacks, custom=custom)  # Checks the names.
        names = list(dict.fromkeys([*attacks, *_ALWAYS]))
        if offline := [name for name in names if name in _OFFLINE]:
            raise ValueError(
                f"The monitor cannot run {offline[0]}. Use `labelguard evaluate` or `audit gradients`."
            )
        self._new_suite = functools.partial(AttackSuite, names, custom=custom, window=window)

        if budget is not None and _checks.number("budget", budget, below=1) <= 0.5:
            raise ValueError(f"budget is an AUC, so it must be above 0.5, but is {budget!r}.")
        if budget_attacks is None:
            budget_attacks = [*(name for name in names if name in GRADIENT_ATTACKS), *(custom or ())]
        if not budget_attacks or not set(budget_attacks) <= {*names, *(custom or ())}:
            raise ValueError(f"budget_attacks must name some of the attacks that run: {', '.join(names)}.")
        if not callable(on_breach):
            _checks.choice("on_breach", on_breach, ("warn", "stop"))
        if budget is None and on_breach != "warn":
            raise ValueError("on_breach does nothing without a budget. Give one, such as budget=0.7.")
        patience = _checks.count("patience", patience)
        self._budget = None if budget is None else Budget(float(budget), budget_attacks, patience)
        self._on_breach = on_breach
        self.steered_by_labels = on_breach == "stop"

        if callable(sinks) or not all(map(callable, sinks)):
            raise ValueError("sinks must be a list of functions, such as [lg.monitor.JsonLinesSink(path)].")
        self._sinks, self._failing = list(sinks), set[int]()
        self._observers: dict[Guard, Callable[[Crossing], None]] = {}
        self._cuts: dict[tuple[Guard, int], Cut] = {}
        self._steps = self._reported_at = self._steps_before_epoch = 0
        self.report: Report | None = None
        self.breach: Breach | None = None

    def attach(self, layer: keras.layers.Layer) -> "LeakageMonitor":
        """Watches a guard, or each guard in a model. In a custom loop, call it before the first step."""
        guards = [part for part in layer._flatten_layers() if isinstance(part, Guard)]
        if not guards:
            raise ValueError(
                "LeakageMonitor found no cut. Put a guard there, or lg.LeakageTap() to only watch."
            )
        for guard in guards:
            guard.check_callback(self)
        for guard in guards:
            if guard not in self._observers:
                self._observers[guard] = functools.partial(self._record, guard)
                guard._runtime.observers.append(self._observers[guard])
        return self

    def detach(self) -> None:
        """Stops watching. A function traced meanwhile keeps counting until it is traced again."""
        while self._observers:
            guard, observer = self._observers.popitem()
            guard._runtime.observers.remove(observer)

    def step(self) -> Report | None:
        """Call after each step of a custom loop, outside `tf.function`. Returns a report when one is due."""
        report = self._advance(self._steps + 1)
        if self.breach and self._on_breach == "stop":
            raise LeakBudgetExceeded(str(self.breach))
        return report

    def flush(self) -> Report | None:
        """Reports on the steps since the last report, as at the end of a custom loop. Returns the latest."""
        if self._steps > self._reported_at:
            self._sample()
            self._publish()
        return self.report

    def on_train_begin(self, logs: Any = None) -> None:
        self.attach(self.model)
        self.breach = None
        self.model.make_train_function(force=True)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._steps_before_epoch = self._steps

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if report := self._advance(self._steps_before_epoch + batch + 1):
            self._after_report(report, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        stopped = self.breach and self._on_breach == "stop"
        if not stopped:
            self.flush()
        if self.report:
            self._after_report(self.report, logs)

    def on_train_end(self, logs: Any = None) -> None:
        self.detach()
        self.model.train_function = None

    def _after_report(self, report: Report, logs: Any) -> None:
        if logs is not None:
            logs.update(report.scalars())
        if self.breach and self._on_breach == "stop":
            self.model.stop_training = True

    def _record(self, guard: Guard, crossing: Crossing) -> None:
        if (guard, crossing.use) not in self._cuts:
            self._cuts[guard, crossing.use] = Cut(self._new_suite(), self._window)
        self._cuts[guard, crossing.use].record(crossing)

    def _advance(self, steps: int) -> Report | None:
        self._steps = steps
        # Not at step 1: an untrained head leaks little, and would dilute the window for long.
        due = min(4 * max(self._reported_at, 1), self._reported_at + self._every)
        # Small batches are sampled step after step, until the attacks have enough rows.
        if steps >= due and (self._sample() or steps >= due + self._every - 1):
            return self._publish()
        return None

    def _sample(self) -> bool:
        if not self._cuts:
            raise RuntimeError(
                "LeakageMonitor has seen no gradient cross the cut. Call attach() before the training step "
                "is first traced, and differentiate with respect to the guard's input or a weight below it."
            )
        enough = [cut.sample() for cut in self._cuts.values()]
        return all(enough)

    def _publish(self) -> Report:
        self._reported_at = self._steps
        cuts = [(guard, cut.report(self._steps)) for (guard, _), cut in self._cuts.items()]
        report, before = worst_of([report for _, report in cuts]), self.breach
        if self._budget:
            self.breach = self._budget.check(cuts)
            report = replace(report, budget=self._budget.limit, over_budget=self.breach is not None)
        self.report = report
        for index, sink in enumerate(self._sinks):
            self._deliver(index, sink, report)
        if self.breach and not before:
            if callable(self._on_breach):
                self._on_breach(self.breach)
            else:
                ending = " Training stops." if self._on_breach == "stop" else ""
                warnings.warn(f"{self.breach}{ending}", RuntimeWarning, stacklevel=2)
        return report

    def _deliver(self, index: int, sink: Callable[[Report], Any], report: Report) -> None:
        try:
            sink(report)
            self._failing.discard(index)
        except Exception as error:
            if index not in self._failing:
                self._failing.add(index)
                name = getattr(sink, "__name__", type(sink).__name__)
                message = (
                    f"The sink {name} failed: {error}. Training goes on, and each report tries it again."
                )
                warnings.warn(message, RuntimeWarning, stacklevel=2)
