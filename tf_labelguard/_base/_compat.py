"""Every private name of TensorFlow or Keras that we use. tests/test_compat.py checks each of them."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.optimizers import Optimizer
from keras.src.backend.common import masking
from tensorflow.python.eager import record
from tensorflow.python.framework import kernels
from tensorflow.python.saved_model import save_context
from tensorflow.python.util import object_identity

TensorSet = object_identity.ObjectIdentitySet  # A plain set cannot hold tensors.
mask_of = masking.get_keras_mask


def under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def tape_is_recording() -> bool:
    return bool(record.could_possibly_record())


def tape_watches(tensor: tf.Tensor) -> bool:
    """Whether a tape that is recording could be asked for a gradient through `tensor`."""
    return bool(record.should_record_backprop([tensor]))


def writing_saved_model() -> bool:
    return bool(save_context.in_save_context())


def is_backward(op: tf.Operation) -> bool:
    """Whether a tape made the op, as part of a stock op's gradient."""
    return bool(op.name.startswith("gradient_tape/"))


def replica_id() -> int:
    """Among this process's replicas."""
    context = tf.distribute.get_replica_context()
    return 0 if context is None or context.num_replicas_in_sync == 1 else int(context._replica_id)


def replica_id_in_cluster() -> int:
    """The public `replica_id_in_sync_group` is a tensor, and this is needed while tracing."""
    context = tf.distribute.get_replica_context()
    return (
        0 if context is None or context.num_replicas_in_sync == 1 else int(context._replica_id_in_sync_group)
    )


def all_layers(layer: keras.layers.Layer) -> list[keras.layers.Layer]:
    """`layer` and every layer inside it."""
    return list(layer._flatten_layers())


def training_option(layer: keras.layers.Layer, training: Any) -> dict[str, Any]:
    """`training=` as a keyword, if the layer's `call` takes it."""
    return {"training": training} if layer._call_has_training_arg else {}


def own_losses(layer: keras.layers.Layer) -> list[tf.Tensor]:
    """The live list of what this one layer added to the loss in its latest call."""
    losses: list[tf.Tensor] = layer._losses
    return losses


def accept_any_inputs(layer: keras.layers.Layer) -> None:
    """Stops Keras from converting the layer's inputs before `call`, as it stops for a Functional model."""
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


def with_mask(tensor: Any, mask: Any) -> Any:
    if mask is not None:
        masking.set_keras_mask(tensor, mask)
    return tensor


def is_activated(scores: tf.Tensor) -> bool:
    """Whether Keras's sigmoid or softmax made `scores`."""
    return hasattr(scores, "_keras_logits")


def graph_of(model: keras.layers.Layer) -> keras.Model | None:
    """The Functional model that holds the graph of a Functional or built Sequential model."""
    if isinstance(model, keras.Sequential):
        return model._functional
    return model if isinstance(model, keras.Function) else None


def is_optional(tensor: Any) -> bool:
    """Whether it is a `keras.Input(optional=True)`."""
    history = getattr(tensor, "_keras_history", None)
    return bool(history and getattr(history.operation, "optional", False))


def compiled_loss(model: keras.Model) -> Any:
    """The function of labels, predictions and weights that `compile` made, without any layer's penalties."""
    return model._compile_loss


def variables_of(optimizer: Optimizer) -> list[keras.Variable]:
    """Those that it was built to train."""
    return list(vars(optimizer).get("_trainable_variables", ()))


def nodes_in_order(model: keras.Model) -> list[Any]:
    """The calls in a Functional model's graph, each after those that it depends on.

    A node has `operation`, `input_tensors` and `output_tensors`.
    """
    by_depth = model._nodes_by_depth
    return [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth] if not node.is_input]


def inner_optimizers(optimizer: Optimizer | None) -> list[Optimizer]:
    """The optimizers that do the updates, each once."""
    if (inner := getattr(optimizer, "inner_optimizer", None)) is not None:
        return inner_optimizers(inner)
    if optimizer is None or not hasattr(optimizer, "optimizers"):
        return [] if optimizer is None else [optimizer]
    return list({id(each): each for part in optimizer.optimizers for each in inner_optimizers(part)}.values())


def fresh_copy(optimizer: Optimizer, *, follows_rate: bool = True) -> Optimizer:
    """The same settings with state, clipping and a loss scale of its own.

    With `follows_rate`, a rate that a callback sets on `optimizer` holds for the copy too.
    """
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        inner = fresh_copy(optimizer.inner_optimizer, follows_rate=follows_rate)
        return type(optimizer)(
            inner, optimizer.initial_scale, optimizer.dynamic_growth_steps, name=optimizer.name
        )
    if (choose := getattr(optimizer, "_optimizer_map", None)) is not None:  # A `MultiOptimizer`.
        copies: dict[int, Optimizer] = {}

        def choose_copy(variable: keras.Variable) -> Optimizer:
            chosen = choose(variable)
            if id(chosen) not in copies:
                copies[id(chosen)] = fresh_copy(chosen, follows_rate=follows_rate)
            return copies[id(chosen)]

        return type(optimizer)(choose_copy, optimizer.loss_scale_factor, name=optimizer.name)

    rate = optimizer._learning_rate
    is_scheduled = not isinstance(rate, keras.Variable)
    try:
        if is_scheduled:  # A user's schedule need not have a config of its own.
            object.__setattr__(optimizer, "_learning_rate", tf.constant(0.0))
        config = dict(optimizer.get_config())
    finally:
        object.__setattr__(optimizer, "_learning_rate", rate)
    if is_scheduled:
        config["learning_rate"] = rate
    elif follows_rate:
        config["learning_rate"] = lambda: optimizer.learning_rate
    copy = type(optimizer).from_config(config)
    for name in ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"):  # No config has these.
        if hasattr(optimizer, name):
            setattr(copy, name, getattr(optimizer, name))
            copy._exclude_from_weight_decay_cache = {}
    return copy


def show_averages(
    wrapper: Optimizer, optimizers: Sequence[Optimizer], variables: Sequence[keras.Variable]
) -> None:
    """Puts the moving averages of several built optimizers where `SwapEMAWeights` looks for one's.

    They keep the order of `variables`, with which older Keras pairs them.
    """
    averages = {
        id(variable): average
        for each in optimizers
        if each.built and each.use_ema
        for variable, average in zip(
            each._trainable_variables, each._model_variables_moving_average, strict=True
        )
    }
    if averaged := [variable for variable in variables if id(variable) in averages]:
        vars(wrapper)["_trainable_variables"] = averaged
        vars(wrapper)["_model_variables_moving_average"] = [averages[id(each)] for each in averaged]


def model_classes() -> tuple[type, ...]:
    """Keras 3's `Model`, and Keras 2's if the program has imported it."""
    keras_2 = sys.modules.get("tf_keras")
    return (keras.Model,) if keras_2 is None else (keras.Model, keras_2.Model)


def keras_2_caller() -> Any:
    """The nearest Keras 2 layer or loss that is being called, or None."""
    keras_2 = sys.modules.get("tf_keras")
    call = keras_2 and running((keras_2.layers.Layer, keras_2.losses.Loss), ("__call__",))
    return call["self"] if call else None


def keras_3_caller() -> Any:
    """The nearest Keras 3 layer or loss that is being called, or None."""
    call = running((keras.layers.Layer, keras.losses.Loss), ("__call__",))
    return call["self"] if call else None


def keras_2_nodes(model: Any) -> list[Any] | None:
    """As `nodes_in_order`, with the inputs' nodes. None if the Keras 2 model has no graph.

    A node has `layer`, `is_input`, `call_args`, `call_kwargs` and `outputs`.
    """
    if not model._is_graph_network:
        return None
    by_depth = model._nodes_by_depth
    return [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]


def keras_2_loss_functions(model: Any) -> list[Callable[[], Any]]:
    """The functions that were given to this model's own `add_loss`."""
    return list(model._callable_losses)


def copy_keras_2_reduction_rule(source: Any, target: Any) -> None:
    """`compile` allows only the loss that it is given to average over a replica's batch."""
    target._allow_sum_over_batch_size = source._allow_sum_over_batch_size


def running(owner: type | tuple[type, ...], methods: Sequence[str]) -> dict[str, Any] | None:
    """The locals of the nearest of these methods of an `owner` on the stack, with its name as "method".

    Keras tells a bare layer nothing of the optimizer or the callbacks, so they are read from there.
    """
    frame: Any = sys._getframe(1)
    while frame is not None:
        name = frame.f_code.co_name.removeprefix("tf__")  # AutoGraph's prefix.
        if name in methods and isinstance(frame.f_locals.get("self"), owner):
            found = {**frame.f_locals, "method": name}
            # Keras 3's or Keras 2's own `fit`, and not an override.
            if name != "fit" or "epoch_iterator" in found or "data_handler" in found:
                return found
        frame = frame.f_back
    return None


def kernels_of(op: str) -> list[Any]:
    """The op's registered KernelDefs, also those for a device that is not present."""
    return list(kernels.get_registered_kernels_for_op(op).kernel)


def dataset_behind(data: Any) -> tf.data.Dataset | None:
    """The data set that `data` is, or that a strategy made it from."""
    dataset = getattr(data, "_original_dataset", data)
    return dataset if isinstance(dataset, tf.data.Dataset) else None


def repeats_in(dataset: tf.data.Dataset) -> int | None:
    """The most copies of a row that the pipeline's `repeat` steps make. None if one has no end."""
    own = int(dataset._count) if type(dataset).__name__ == "_RepeatDataset" else 1
    earlier = [repeats_in(each) for each in dataset._inputs()]
    return None if own < 0 or None in earlier else own * max(filter(None, earlier), default=1)
