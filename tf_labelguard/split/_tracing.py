"""Turns steps into graphs: for Keras's loops, and for a party, which has none."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard.split._bad_batches import plain_errors
from tf_labelguard.split._callbacks import note_true_figures


class Purpose(enum.Enum):
    """What a step must know of the call that runs it. Each purpose has a trace of its own."""

    PLAIN = enum.auto()
    BY_CLASS = enum.auto()  # The weights come from `class_weight`.
    PRIVATE_VALIDATION = enum.auto()  # The guard sees these validation rows.
    PREDICT = enum.auto()  # Not an export, which traces the same step for a server with no XLA.


class KerasSteps:
    """Makes the functions that a protected model's `fit`, `evaluate` and `predict` call for each batch."""

    def __init__(self, model: keras.Model) -> None:
        self.purpose, self._model = Purpose.PLAIN, model
        self._under_xla: dict[Callable[..., Any], Callable[..., Any]] = {}

    @contextlib.contextmanager
    def running_for(self, purpose: Purpose) -> Iterator[None]:
        """Encloses `fit`, `evaluate` and the like. A callback may call one inside another."""
        note_true_figures()  # Every call that comes here returns some.
        before, self.purpose = self.purpose, purpose
        try:
            yield
        finally:
            self.purpose = before

    def make(self, attribute: str, make_original: Callable[..., None], force: bool) -> None:
        """Sets the model's `attribute` to a function that runs Keras's own, traced once for each purpose."""
        model, functions = self._model, {}

        def function(data: Any) -> Any:
            if self.purpose not in functions:
                # Keras would put the whole step under XLA. The account needs the host, so `run` does it.
                wanted, model.jit_compile = model.jit_compile, False
                make_original(force=True)
                functions[self.purpose], model.jit_compile = getattr(model, attribute), wanted
                setattr(model, attribute, function)
            with plain_errors(model.guard):
                try:
                    return functions[self.purpose](data)
                except (ValueError, TypeError, LookupError):
                    del functions[self.purpose]  # After a failed first trace it would do nothing.
                    raise

        if force or getattr(model, attribute) is None:
            self._under_xla.clear()
            setattr(model, attribute, function)

    def run(self, part: Callable[[Any], Any], argument: Any) -> Any:
        """Runs the part of a step that XLA can take, under XLA if the model was compiled so."""
        model = self._model
        if not model.jit_compile or model.run_eagerly or _compat.under_xla() or tf.distribute.has_strategy():
            return part(argument)
        if part not in self._under_xla:
            self._under_xla[part] = tf.function(
                part, jit_compile=True, autograph=False, reduce_retracing=True
            )
        return self._under_xla[part](argument)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Traced once for each structure of arguments, whatever the batch size."""
    traces: dict[str, Any] = {}

    def call(*arguments: Any) -> Any:
        tensors = each_array(tf.convert_to_tensor, arguments)
        specs = each_array(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), tensors)
        if (key := repr(specs)) not in traces:
            traces[key] = tf.function(function, autograph=False).get_concrete_function(*specs)
        return traces[key](*tensors)

    return call


def over_replicas(strategy: tf.distribute.Strategy, step: Callable[..., Any], batch: Any) -> Any:
    """Runs `step` on each replica's share of the rows, and joins the results in the order of the rows."""
    replicas = strategy.num_replicas_in_sync
    if replicas == 1:
        return strategy.run(step, batch)

    def share(x: tf.Tensor) -> tf.Tensor:
        rows, index = tf.shape(x)[0], _compat.replica_id_in_cluster()
        return x[rows * index // replicas : rows * (index + 1) // replicas]

    results = strategy.run(lambda: step(*each_array(share, batch)))
    return tf.nest.map_structure(lambda part: strategy.gather(part, axis=0), results)


def each_array(function: Callable[[Any], Any], structure: Any) -> Any:
    """Leaves None and flags as they are."""
    return tf.nest.map_structure(lambda x: x if x is None or isinstance(x, bool) else function(x), structure)
