"""The label holder's head and guard, as a run over the network drives and measures them."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from scipy import special

from tf_labelguard import guards
from tf_labelguard._base._ids import HashedIds
from tf_labelguard.attacks._auc import auc
from tf_labelguard.attacks._catalogue import EMBEDDING_ATTACKS
from tf_labelguard.monitor import LeakageMonitor
from tf_labelguard.parties.rows._reading import USERS
from tf_labelguard.parties.rows._schedule import Batch, Use
from tf_labelguard.parties.runs._halves import is_finite
from tf_labelguard.parties.runs._history import History
from tf_labelguard.parties.runs._side import one_line_errors, restore
from tf_labelguard.privacy import PrivacyStatement
from tf_labelguard.split import ActiveParty
from tf_labelguard.split._tracing import compiled
from tf_labelguard.tabular import InputSpec, Table, model_inputs

_LOOKS = "/looks"  # No Keras input can have this name.
_LOSSES, _LOGITS = "held_out/losses", "held_out/logits"


class Learner:
    """Trains the head on batches, and scores it on those that are held out.

    Attributes:
        shareable: The head that the partner may keep, if there is one.
        losses: Each epoch's sum over the validation rows.
    """

    def __init__(self, history: History, fitted: Mapping[str, Any]) -> None:
        self._terms, self._spec = terms, spec = history.terms, history.terms.spec
        if terms.seed is not None:
            keras.utils.set_random_seed(terms.seed)
        self.half = half = spec.build(fitted, history.feature_names)
        options: dict[str, Any] = {"optimizer": terms.optimizer, "sample_weights": terms.sample_weights}
        if isinstance(terms.chosen_guard, guards.GuardSpec):
            settings = {**terms.guard_settings, "key_file": history.key_file, "revision": history.revision}
            options["guard"] = guards.make(terms.chosen_guard, settings)
            options.update(cut_tensors=len(spec.cut), shadow_inputs=half.shadow_inputs, public=spec.public)
        self.party = ActiveParty(spec.whole or half.model, unguarded=True, **options)
        self._monitor = (terms.monitor or LeakageMonitor(every=20, window=200_000)).attach(self.party.guard)
        self._is_watched = True
        shadow = self.party.shareable_head
        self.shareable = None if shadow is None else half._replace(model=shadow, names=half.shadow_inputs)
        heads = [half, self.shareable] if self.shareable else [half]
        self._predict = compiled(lambda cut, inputs: [spec.predict(head, cut, inputs) for head in heads])
        self.losses: list[float] = []
        self._test_logits: list[np.ndarray] = []

    def state(self) -> dict[str, np.ndarray]:
        logits = {_LOGITS: np.concatenate(self._test_logits)} if self._test_logits else {}
        return {**self.party.state(), _LOSSES: np.array(self.losses), **logits}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        restore(self.party, state)
        self.losses = list(state.get(_LOSSES, ()))
        self._test_logits = [state[_LOGITS]] if _LOGITS in state else []

    def encode(self, rows: Table) -> dict[str, np.ndarray]:
        inputs = self.half.feed.encode(rows) if self.half.names else {}
        if looks := self._terms.looks:
            inputs[_LOOKS] = model_inputs(rows, {looks: InputSpec("int64")})[looks]
        if self._terms.users:
            inputs[USERS] = rows.columns[USERS].array.to_numpy()
        return inputs

    def count(self, batches: Callable[[], Iterable[Batch]]) -> None:
        """Shows all training rows to a guard that pools labels. It reuses what it has released of them."""
        self.party.prepare(lambda: ((self._labels(batch), self._row_names(batch)) for batch in batches()))

    @one_line_errors()
    def take(self, cut: Sequence[np.ndarray], batch: Batch, epoch: int) -> dict[int, np.ndarray]:
        """The guarded gradients, by their places in the cut. A mask has none, nor have held-out rows."""
        if batch.use is Use.TRAINING:
            self.watch()
            gradients = keras.tree.flatten(self._call(self.party.train_step, cut, batch))
            self._is_watched = False
            return {place: gradient for place, gradient in enumerate(gradients) if gradient is not None}
        if batch.use is Use.TEST:
            self._test_logits.append(self._logits(cut, batch))
            return {}
        if self._terms.has_proof:  # Then no true label may choose when to stop.
            loss = self._call(self.party.private_loss, cut, batch)
        else:
            loss = _log_loss(self._logits(cut, batch)[:, 0], batch.labels[:, 0])
        if epoch == len(self.losses):
            self.losses.append(0.0)
        self.losses[epoch] += loss * len(batch.numbers)
        return {}

    def watch(self) -> None:
        """Lets the monitor see the last step. Its attacks can run while the partners work."""
        if not self._is_watched:
            self._is_watched = True
            self._monitor.step()

    def has_diverged(self) -> bool:
        return not is_finite([*self._test_logits, *self.half.model.weights])

    def figures(self, test_labels: np.ndarray) -> dict[str, Any]:
        """The heads' test figures, and what the monitor found on the last rows that this process saw."""
        self.watch()
        report = self._monitor.flush()
        self._monitor.detach()
        leaks = (
            {name: leak.auc for name, leak in report.leaks.items() if np.isfinite(leak.auc)} if report else {}
        )
        logits, labels = np.concatenate(self._test_logits).T, test_labels.T
        found: dict[str, Any] = {**_utility(logits[0], labels[0]), "leak_auc": leaks}
        if of_gradients := [leak for name, leak in leaks.items() if name not in EMBEDDING_ATTACKS]:
            found["worst_leak"] = max(of_gradients)
        if self.shareable:
            found["shareable_auc"] = auc(logits[-1], labels[0])
        if others := dict(enumerate(self._terms.columns.other_labels, 1)):
            found["other_outputs"] = {name: _utility(logits[at], labels[at]) for at, name in others.items()}
        return found

    def privacy_statement(self, positive_rate: float) -> PrivacyStatement:
        """It names our columns, where the guard knows only the inputs that they became."""
        statement = self.party.privacy_statement(positive_rate=positive_rate)
        theirs = [name for name in statement.inputs if name not in self.half.names]
        ours = self.half.feed.front([name for name in statement.inputs if name in self.half.names]).names
        return dataclasses.replace(statement, inputs=(*(theirs or ["the partner's features"]), *ours))

    def _logits(self, cut: Sequence[np.ndarray], batch: Batch) -> np.ndarray:
        """A column for each output, in the order of the labels; and then the shareable head's for `label`."""
        served, *shared = self._predict(cut, {name: batch.inputs[name] for name in self.half.names})
        place = self._terms.label_output
        columns = [served.pop(place), *served, *(outputs[place] for outputs in shared)]
        return np.stack([np.ravel(column) for column in columns], axis=1)

    def _call(self, method: Callable[..., Any], cut: Sequence[np.ndarray], batch: Batch) -> Any:
        features = [batch.inputs[name] for name in self.half.names]
        return method(cut, self._labels(batch), features=features, **self._row_names(batch))

    def _labels(self, batch: Batch) -> np.ndarray | list[np.ndarray]:
        """In the order of the outputs. A batch has `label` first."""
        first, *others = (batch.labels[:, [place]] for place in range(len(self._spec.outputs)))
        others.insert(self._terms.label_output, first)
        return others if len(others) > 1 else first

    def _row_names(self, batch: Batch) -> dict[str, Any]:
        return {
            "ids": HashedIds(batch.numbers),
            "users": HashedIds(batch.inputs[USERS]) if self._terms.users else None,
            "looks": batch.inputs.get(_LOOKS),
            "groups": batch.groups or None,
            "sample_weight": batch.labels[:, -1] if self._terms.weight else None,
        }


def _log_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean(np.logaddexp(0, logits) - labels * logits))


def _utility(logits: np.ndarray, labels: np.ndarray) -> dict[str, float | None]:
    """A figure that cannot be measured is None. To fail instead would tell the partner of the labels."""
    logits = logits.astype(np.float64)
    calibration = float(special.expit(logits).mean() / labels.mean()) if labels.any() else None
    return {
        "test_auc": auc(logits, labels),
        "log_loss": _log_loss(logits, labels),
        "calibration": calibration,
    }
