"""The two ways in which true labels can be in the partner's weights: sharing, and earlier training."""

import gc
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import h5py
import keras
import tensorflow as tf
from keras import initializers

from tf_labelguard._base import _compat
from tf_labelguard._base._compat import inner_optimizers
from tf_labelguard.guards._shadow import learnt_weights
from tf_labelguard.split._graph import ids_of

# Marks stand on the weights and optimizers themselves, since several models may hold the same layers.
SAW_LABELS = "labelguard_saw_labels"  # It has learnt with no proof.
STARTED_CLEAN = "labelguard_started_clean"  # A guard with a proof has accepted it, so its values may change.
_IS_GUARDED = "labelguard_is_guarded"


def _shared_layer_error(name: str) -> ValueError:
    return ValueError(
        f"Both halves use {name!r}, so true labels would reach the partner through its weights. Give each "
        "half a layer of its own, or add the partner's uses of it to the cut."
    )


def require_no_shared_layer(partner: keras.layers.Layer, head: keras.layers.Layer) -> None:
    theirs = ids_of(learnt_weights(partner))
    for layer in reversed(_compat.all_layers(head)):
        if any(id(weight) in theirs for weight in learnt_weights(layer)):
            raise _shared_layer_error(layer.name)


def require_unread(variables: Sequence[keras.Variable], read: Sequence[tf.Variable]) -> None:
    """Catches a half that reaches the other's weights through a closure, which Keras does not track."""
    identities = ids_of(read)
    for variable in variables:
        if id(variable.value) in identities:
            raise _shared_layer_error(variable.path)


def mark(weights: Iterable[keras.Variable], fact: str) -> None:
    for weight in weights:
        setattr(weight, fact, True)


def has_labels_in(weights: Iterable[keras.Variable]) -> bool:
    return any(hasattr(weight, SAW_LABELS) for weight in weights)


def note_guarded(trainer: keras.optimizers.Optimizer | keras.Model) -> None:
    """The steps of this optimizer or model are not plain training."""
    for each in (trainer, *inner_optimizers(trainer)):
        vars(each)[_IS_GUARDED] = True


def was_trained_without_proof(weights: Sequence[keras.Variable]) -> bool:
    """Whether that is known, from our marks or from any optimizer or model of this process.

    Keras leaves no trace on a weight that it trains, and a layer does not know the models that hold it. So
    they are looked for among the live objects that refer to their classes. `gc.get_objects` would also hold
    the tuples that other threads are filling, which makes those threads fail.
    """
    wanted, kinds = ids_of(weights), [keras.Optimizer, keras.Model]
    for kind in kinds:  # The list grows as it is read.
        kinds += kind.__subclasses__()
    for each in (x for x in gc.get_referrers(*kinds) if type(x) in kinds and _IS_GUARDED not in vars(x)):
        if isinstance(each, keras.Model):
            if getattr(vars(each).get("history"), "epoch", None):
                mark((weight for weight in each.trainable_weights if id(weight) in wanted), SAW_LABELS)
        elif (held := [w for w in _compat.variables_of(each) if id(w) in wanted]) and each.iterations.numpy():
            mark(held, SAW_LABELS)
    return has_labels_in(weights)


def was_loaded_or_set(half: keras.layers.Layer) -> bool:
    """Whether a weight of a stock layer holds values that its initializer cannot have given.

    One such value, however often it stands, was set by design, as an LSTM's forget bias is.
    """
    for layer in (each for each in _compat.all_layers(half) if type(each).__module__.startswith("keras.")):
        for weight in layer.weights:
            bounds = _bounds_of(getattr(layer, f"{weight.name}_initializer", None))
            if bounds and not hasattr(weight, STARTED_CLEAN) and not weight.name.startswith("moving_"):
                values, rounding = weight.numpy(), max(map(abs, bounds)) / 100
                outside = values[(values < bounds[0] - rounding) | (values > bounds[1] + rounding)]
                if outside.size and outside.min() < outside.max():
                    return True
    return False


def _bounds_of(start: initializers.Initializer | None) -> tuple[float, float] | None:
    if isinstance(start, initializers.RandomUniform):
        return start.minval, start.maxval
    if isinstance(start, initializers.RandomNormal | initializers.TruncatedNormal):
        return start.mean - 8 * start.stddev, start.mean + 8 * start.stddev
    return (0, 0) if isinstance(start, initializers.Zeros) else None


def is_of_a_plain_model(path: Path) -> bool:
    if not path.is_file() or not path.name.endswith((".weights.h5", ".keras")):
        return False
    weights = zipfile.Path(path, "model.weights.h5") if path.suffix == ".keras" else path
    with weights.open("rb") as file, h5py.File(file) as groups:
        return "guard" not in groups and "head" not in groups
