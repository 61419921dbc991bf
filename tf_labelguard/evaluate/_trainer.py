"""Takes steps of a `SplitModel`, and shows what crossed its cut."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.evaluate._watch import Traffic
from tf_labelguard.guards._step_parts import Crossing
from tf_labelguard.split import SplitModel

EXAMPLE_ID = "labelguard_example_id"
_PREDICT_ROWS = 16_384


class Trainer:
    """Compiles `model`, and runs the step that `fit` would.

    With `averaged_steps`, it keeps a moving average of the weights over about so many steps.
    """

    def __init__(
        self, model: SplitModel, optimizer: Any, *, watched: bool, averaged_steps: float = 0
    ) -> None:
        model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True), jit_compile=False)
        self.model, self._watched = model, watched
        self.names = [*model.partner_inputs, *model.own_inputs]
        self._momentum = math.exp(-1 / averaged_steps) if averaged_steps else 0.0
        self._weights = list(model.trainable_variables) if averaged_steps else []
        self._means = [tf.Variable(tf.zeros(weight.shape)) for weight in self._weights]
        self._steps = 0
        self._traced: dict[str, Any] = {}

    def step(self, features: Mapping[str, np.ndarray], labels: np.ndarray) -> Traffic | None:
        outputs = self._run("step", self._step, dict(features), labels.astype(np.float32)[:, None])
        self._steps += 1
        return Traffic(*map(np.asarray, outputs)) if outputs else None

    def _step(self, features: dict[str, tf.Tensor], labels: tf.Tensor) -> list[tf.Tensor]:
        seen: list[tf.Tensor] = []

        def observe(crossing: Crossing) -> None:
            candidates = crossing.candidates() if crossing.candidates else []
            matrices = crossing.embeddings, crossing.clean, crossing.sent, *candidates
            seen.extend(tf.cast(matrix, tf.float32) for matrix in matrices)

        with contextlib.ExitStack() as stack:
            if self._watched:
                self.model.guard.add_observer(observe)
                stack.callback(self.model.guard.remove_observer, observe)
            self.model.train_step((features, labels))
        for mean, weight in zip(self._means, self._weights, strict=True):
            mean.assign_sub((1 - self._momentum) * (mean - weight))
        return seen

    def _run(self, name: str, function: Any, *arguments: Any) -> Any:
        """Traces `function` once, for any number of rows."""
        if name not in self._traced:
            specs = tf.nest.map_structure(_spec, arguments)
            self._traced[name] = tf.function(function, autograph=False).get_concrete_function(*specs)
        return self._traced[name](*tf.nest.map_structure(tf.constant, arguments))

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        latest = [weight.numpy() for weight in self._weights]
        for mean, weight in zip(self._means, self._weights, strict=True):
            weight.assign(mean / (1 - self._momentum**self._steps))
        yield
        for value, weight in zip(latest, self._weights, strict=True):
            weight.assign(value)

    def logits(
        self, inputs: Mapping[str, np.ndarray], rows: np.ndarray, *, shareable: bool = False
    ) -> np.ndarray:
        """`inputs` has an array for each of `names`."""

        name = "shareable" if shareable else "served"
        model = self.model.shareable() if shareable and name not in self._traced else self.model

        def predict(features: dict[str, tf.Tensor]) -> tf.Tensor:
            given = [features[tensor.name] for tensor in model.inputs] if shareable else features
            return tf.cast(tf.reshape(tf.nest.flatten(model(given, training=False))[0], [-1]), tf.float64)

        parts = np.array_split(rows, len(rows) // _PREDICT_ROWS + 1)
        return np.concatenate([self._run(name, predict, self.features(inputs, part)) for part in parts])

    def features(self, inputs: Mapping[str, np.ndarray], rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: inputs[name][rows] for name in self.names}


def _spec(array: np.ndarray) -> tf.TensorSpec:
    return tf.TensorSpec([None, *array.shape[1:]], tf.string if array.dtype == object else array.dtype)
