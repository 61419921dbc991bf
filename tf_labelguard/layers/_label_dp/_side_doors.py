"""Finds and refuses set-ups in which true labels could steer the partner's gradient."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

_PASS_NO_GRADIENT = ("StopGradient", "ZerosLike", "OnesLike")


def running(*methods: str) -> dict[str, Any] | None:
    """The name and locals of the nearest of these `keras.Model` methods on the stack.

    Keras tells a layer nothing of the optimizer or the callbacks, so they are read from there.
    """
    frame: Any = sys._getframe(1)
    while frame is not None:
        name = frame.f_code.co_name.removeprefix("tf__")  # AutoGraph's prefix.
        if name in methods and isinstance(frame.f_locals.get("self"), keras.Model):
            found = {**frame.f_locals, "method": name}
            if name != "fit" or "epoch_iterator" in found:
                return found
        frame = frame.f_back
    return None


def check_optimizer(optimizer: Any) -> None:
    if getattr(getattr(optimizer, "inner_optimizer", optimizer), "global_clipnorm", None) is not None:
        raise ValueError(
            "global_clipnorm scales every update by a norm that true labels enter, which breaks LabelDP's "
            "guarantee. Use clipnorm or clipvalue."
        )


def check_callbacks(callbacks: Iterable[keras.callbacks.Callback]) -> None:
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.ModelCheckpoint):
            continue
        if getattr(callback, "monitor", "epsilon") != "epsilon":
            raise ValueError(
                f"{type(callback).__name__} steers training by a figure that true labels enter, which breaks "
                "LabelDP's guarantee. Fix the epochs and the learning rates beforehand."
            )
        if getattr(callback, "_on_breach", None) == "stop":
            raise ValueError(
                'on_breach="stop" would end training at a step that true labels decide, which breaks '
                'LabelDP\'s guarantee. Use on_breach="warn", and max_epsilon as the limit.'
            )


def check_losses(outputs: int) -> None:
    losses = getattr(step["self"], "loss", None) if (step := running("train_step")) else None
    if sum(loss is not None for loss in tf.nest.flatten(losses)) > outputs:
        raise ValueError(
            "The model has more losses than LabelDP's head has outputs, so some labels go around the guard. "
            "Put every task into one head, under one budget."
        )


def _reach(start: Iterable[tf.Tensor], step: Callable[[tf.Tensor], Iterable[tf.Tensor]]) -> list[tf.Tensor]:
    found = {id(tensor): tensor for tensor in start}
    waiting = list(found.values())
    while waiting:
        for tensor in step(waiting.pop()):
            if id(tensor) not in found:
                found[id(tensor)] = tensor
                waiting.append(tensor)
    return list(found.values())


def check_graph(inputs: Sequence[tf.Tensor], served: Sequence[tf.Tensor], gated: Sequence[tf.Tensor]) -> None:
    """Refuses a traced step in which a loss on true labels has another route to what lies below the guard.

    Args:
        inputs: What the guard received.
        served: The true labels, and the served head's outputs.
        gated: The guard's outputs.
    """
    graph = tf.compat.v1.get_default_graph()
    if tf.executing_eagerly() or not inputs or gated[0].graph is not graph:
        return
    inputs, served = ([t for t in part if getattr(t, "graph", None) is graph] for part in (inputs, served))
    order = {op: index for index, op in enumerate(graph.get_operations())}
    since = min((order[tensor.op] for tensor in inputs), default=0)  # Earlier steps may share the graph.

    def later(tensor: tf.Tensor) -> list[tf.Tensor]:
        return [out for op in tensor.consumers() if order[op] >= since for out in op.outputs]

    def earlier(tensor: tf.Tensor) -> list[tf.Tensor]:
        if tensor.op is gated[0].op or tensor.op.type in _PASS_NO_GRADIENT or not differentiable(tensor):
            return []
        return [source for source in tensor.op.inputs if differentiable(source) and not is_penalty(source)]

    def is_penalty(tensor: tf.Tensor) -> bool:
        """A regulariser: one number that no label enters, on its way into the total loss."""
        return tensor.dtype.is_floating and tensor.shape.rank == 0 and id(tensor) not in tainted_ids

    def differentiable(tensor: tf.Tensor) -> bool:
        return bool(tensor.dtype.is_floating or tensor.dtype == tf.resource)

    tainted = _reach(served, later)
    tainted_ids = {*map(id, tainted)}
    above = {*map(id, _reach(tainted, earlier))}
    below = _reach(inputs, earlier)
    variables = {id(held) for _, held in graph.captures if held.dtype == tf.resource}
    # A raw feature may go anywhere. The cut, and every weight below the guard, may not.
    if id(inputs[0]) in above or any(id(tensor) in above & variables for tensor in below):
        raise ValueError(
            "True labels have a route around LabelDP: the cut, or a layer below the guard, also feeds the "
            "head or a loss directly. Move that part into the head, or wrap it in keras.ops.stop_gradient."
        )
