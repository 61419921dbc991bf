"""The label holder's head and guard, as a run over the network drives them."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._ids import HashedIds
from tf_labelguard.attacks import Leak
from tf_labelguard.evaluate._halves import Half
from tf_labelguard.monitor import LeakageMonitor
from tf_labelguard.parties.rows._reading import USERS
from tf_labelguard.parties.rows._schedule import Batch
from tf_labelguard.parties.runs._halves import HalfSpec, flat_argument, same_model
from tf_labelguard.parties.runs._terms import Terms
from tf_labelguard.privacy import PrivacyStatement
from tf_labelguard.split import SplitModel
from tf_labelguard.split._active_party import ActiveParty
from tf_labelguard.split._tracing import compiled
from tf_labelguard.tabular import InputSpec, Table, model_inputs

_LOOKS = "/looks"  # No Keras input can have this name.


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """TensorFlow puts a long trace around the error of a step."""
    try:
        yield
    except tf.errors.OpError as error:
        lines = (line.strip() for line in error.message.splitlines())
        cause = [line for line in lines if line and not re.match(r'\[\[|\[Op:|File "|\d+ (succ|deriv)', line)]
        raise InputError(f"The model failed on a batch: {cause[-1]:.500}") from error


class Learner:
    """Trains the head on batches, and scores it.

    Attributes:
        shareable: The head that the partner may keep, if there is one.
    """

    def __init__(self, spec: HalfSpec, half: Half, terms: Terms, key_file: Path, revision: int) -> None:
        self.half, self._spec, self._terms = half, spec, terms
        options: dict[str, Any] = {"optimizer": terms.optimizer, "unguarded": True}
        if terms.sample_weights:
            options["sample_weights"] = terms.sample_weights
        if isinstance(terms.guard, SplitModel):
            self.party = ActiveParty(terms.guard, **options)
        else:
            self.party = ActiveParty(
                half.model,
                guard=terms.make_guard(key_file, revision),
                cut_tensors=len(spec.cut.tensors),
                shadow_inputs=half.shadow_inputs,
                public=spec.public,
                **options,
            )
        self._monitor = (terms.monitor or LeakageMonitor(every=20, window=200_000)).attach(self.party.guard)
        self._is_watched = True
        self.shareable: Half | None = None
        if (shadow := self.party.shareable_head) is not None:
            self.shareable = half._replace(model=shadow, names=half.shadow_inputs)
            self._run_shareable = compiled(lambda *parts: shadow(flat_argument(*parts), training=False))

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

    def learn(self, cut: Sequence[np.ndarray], batch: Batch) -> list[np.ndarray | None]:
        """The guarded gradient of each tensor, and None for a mask."""
        self.watch()
        with one_line_errors():
            gradients = self.party.train_step(
                self._spec.cut_in_structure(cut), self._labels(batch), **self._step_options(batch)
            )
        self._is_watched = False
        return list(keras.tree.flatten(gradients))

    def validation_loss(self, cut: Sequence[np.ndarray], batch: Batch) -> float:
        """The batch's mean. Under a guard with a proof it is the private loss, which no true label enters."""
        if not self._terms.has_proof:
            logits, labels = self.logits(cut, batch)[:, 0], batch.labels[:, 0]
            return float(np.mean(np.logaddexp(0, logits) - labels * logits))
        with one_line_errors():
            return float(
                self.party.private_loss(
                    self._spec.cut_in_structure(cut), self._labels(batch), **self._step_options(batch)
                )
            )

    def logits(self, cut: Sequence[np.ndarray], batch: Batch) -> np.ndarray:
        """A column for each output, in the order of the labels; and then the shareable head's for `label`."""
        features = [batch.inputs[name] for name in self.half.names]
        with one_line_errors():
            served = keras.tree.flatten(
                self.party.predict(self._spec.cut_in_structure(cut), features=features)
            )
            columns = [served.pop(self._terms.label_output), *served]
            if self.shareable:
                shared = self._run_shareable(list(cut), [batch.inputs[name] for name in self.shareable.names])
                columns.append(keras.tree.flatten(shared)[self._terms.label_output])
        return np.stack([np.ravel(np.asarray(each, np.float32)) for each in columns], axis=1)

    def watch(self) -> None:
        """Lets the monitor see the last step. Its attacks can run while the partners work."""
        if not self._is_watched:
            self._is_watched = True
            self._monitor.step()

    def leaks(self) -> Mapping[str, Leak]:
        """What the monitor found on the last rows that this process trained on."""
        self.watch()
        report = self._monitor.flush()
        self._monitor.detach()
        return report.leaks if report else {}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        with same_model():
            self.party.restore(state)

    def privacy_statement(self, positive_rate: float) -> PrivacyStatement:
        """It names our columns, where the guard knows only the inputs that they became."""
        statement = self.party.privacy_statement(positive_rate=positive_rate)
        theirs = [name for name in statement.inputs if name not in self.half.names]
        ours = self.half.feed.front([name for name in statement.inputs if name in self.half.names]).names
        return dataclasses.replace(statement, inputs=(*(theirs or ["the partner's features"]), *ours))

    def _labels(self, batch: Batch) -> np.ndarray | list[np.ndarray]:
        """In the order of the outputs. A batch has `label` first."""
        first, *others = (batch.labels[:, [place]] for place in range(len(self._spec.outputs)))
        others.insert(self._terms.label_output, first)
        return others if len(others) > 1 else first

    def _row_names(self, batch: Batch) -> dict[str, Any]:
        names = {
            "ids": HashedIds(batch.numbers),
            "looks": batch.inputs.get(_LOOKS),
            "groups": batch.groups or None,
        }
        if USERS in batch.inputs:
            names["users"] = HashedIds(batch.inputs[USERS])
        if self._terms.weight:
            names["sample_weight"] = batch.labels[:, -1]
        return {role: values for role, values in names.items() if values is not None}

    def _step_options(self, batch: Batch) -> dict[str, Any]:
        return {"features": [batch.inputs[name] for name in self.half.names], **self._row_names(batch)}
