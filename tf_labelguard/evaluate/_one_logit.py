"""The form of model that the commands train. Nothing here imports TensorFlow until it is called."""

from typing import Any

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError


def require_one_logit(model: Any) -> Any:
    """Returns `model` if it is a Keras model whose only output is one logit for each row."""
    import keras

    _checks.not_keras_2(model=model)
    if not isinstance(model, keras.Model):
        raise InputError(f"The function must return a Keras model, but returned a {type(model).__name__}.")
    if not getattr(model, "outputs", None):
        raise InputError("The model's inputs are unknown. Build it from keras.Input, one for each column.")
    shapes = [tuple(output.shape) for output in model.outputs]
    if len(shapes) != 1 or shapes[0][1:] not in ((), (1,)):
        raise InputError(f"The model must give one logit for each row, but gives the shapes {shapes}.")
    if _ends_in_probability(model):
        raise InputError("The model gives a probability. Remove its last sigmoid, so that it gives a logit.")
    return model


def _ends_in_probability(model: Any) -> bool:
    import keras

    # `operations` lists layers and keras.ops alike, with the one that gives the output last.
    steps = model.layers if isinstance(model, keras.Sequential) else model.operations
    reshapes = keras.layers.Flatten | keras.layers.Reshape | keras.layers.Identity
    last = next(step for step in reversed(steps) if not isinstance(step, reshapes))
    if isinstance(last, keras.Sequential) or (
        isinstance(last, keras.Model) and isinstance(last, keras.Function)
    ):
        return _ends_in_probability(last)
    squashes = (keras.activations.sigmoid, keras.activations.softmax)
    return getattr(last, "activation", None) in squashes or type(last).__name__ in ("Sigmoid", "Softmax")
