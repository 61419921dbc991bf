"""The plain pieces, for any pipeline: randomising in `tf.data`, and the loss that undoes its bias."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard import _checks
from tf_labelguard._saving import read_format, register, require_tensorflow, with_format
from tf_labelguard.layers._label_dp import _key_file
from tf_labelguard.layers._label_dp._randomizer import Key, Mechanism, id_numbers
from tf_labelguard.layers._label_dp._tasks import Task
from tf_labelguard.ops.internal import (
    active_path,
    epsilon_from,
    per_row,
    response_loss,
    secret_key,
    warn_if_weak,
)

Ids = str | int | Callable[[Any], Any]


def check_negative_rate(rate: float) -> float:
    if _checks.number("negative_rate", rate) > 1:
        raise ValueError(f"negative_rate is a share, so it must be at most 1, but is {rate!r}.")
    return float(rate)


def _randomized(
    mechanism: Mechanism, key: Key | None, ids: Ids | None, features: Any, labels: Any
) -> tf.Tensor:
    path, (y, _) = active_path(), mechanism.tasks[0].class_numbers(labels)
    if key is None or ids is None:
        return mechanism.randomize_afresh([y], secret_key(path), path)[0]
    numbers = id_numbers(ids(features) if callable(ids) else features[ids])
    numbers = per_row(numbers, y, "There must be one ID for each label.")
    return mechanism.randomize([y], key.words.read(), numbers, path)[0]


def randomize_labels(
    *,
    epsilon: float | None = None,
    sum_kl: float | None = None,
    classes: int = 2,
    ids: Ids | None = None,
    key_file: str | os.PathLike[str] | None = None,
    task: str = "label",
    revision: int = 0,
) -> Callable[[Any, tf.Tensor], tuple[Any, tf.Tensor]]:
    """A function for `dataset.map` that randomises the label of `(features, label)`, batched or not.

    It keeps no account and cannot tell a lost key from a first run, as `LabelDP` does. Train on the
    result with `DebiasedCrossentropy`.

    Args:
        epsilon, sum_kl, key_file, task, revision: As for `LabelDP`, whose draws these equal.
        classes: How many values the label has. Labels are class numbers or one-hot rows of a batch.
        ids: The ID's key or index in the features, or a function of them. Without it every pass draws
            afresh and spends epsilon again.

    Example:
        dataset = dataset.map(lg.randomize_labels(epsilon=1, ids="id", key_file="labels.key"))
    """
    kind = Task(1, _checks.count("classes", classes, least=2), classes > 2)
    revision = _checks.count("revision", revision, least=0)
    mechanism = Mechanism(epsilon_from(epsilon, sum_kl), (kind,), task, revision)
    warn_if_weak(mechanism.epsilon, classes)
    if (ids is None) != (key_file is None):
        raise ValueError("ids= and key_file= go together: with both, each label is randomised once.")
    key = None if key_file is None else Key(_key_file.load(os.fspath(key_file), may_create=True), mechanism)
    if key is None:
        warnings.warn("Without ids=, each pass over this dataset spends epsilon again.", stacklevel=2)

    @tf.autograph.experimental.do_not_convert
    def randomize(features: Any, labels: tf.Tensor) -> tuple[Any, tf.Tensor]:
        y = _randomized(mechanism, key, ids, features, labels)
        y = tf.one_hot(y, classes) if labels.shape[1:] == [classes] else y
        return features, tf.ensure_shape(tf.reshape(tf.cast(y, labels.dtype), tf.shape(labels)), labels.shape)

    return randomize


def downsample(
    dataset: tf.data.Dataset, mechanism: Mechanism, key: Key, ids: Ids, rate: float, seed: int | None
) -> tf.data.Dataset:
    spec = dataset.element_spec
    if not isinstance(spec, tuple) or len(spec) != 2 or spec[1].shape.num_elements() != 1:
        raise ValueError("downsample takes unbatched (features, label) pairs. Batch afterwards.")

    @tf.autograph.experimental.do_not_convert
    def thin(features: Any, labels: tf.Tensor) -> Any:
        positive = _randomized(mechanism, key, ids, features, labels) == 1
        keep = positive | (tf.random.uniform(tf.shape(positive), seed=seed) < rate)
        rows = (features, labels, tf.where(positive, 1.0, 1 / rate))
        return tf.nest.map_structure(lambda x: tf.boolean_mask(x, keep), rows)

    return dataset.batch(4096).map(thin).unbatch()


@register
class DebiasedCrossentropy(keras.losses.Loss):
    """The cross-entropy of randomised labels, whose minimum predicts the *true* label's probability.

    For a binary label kept with probability k it is the likelihood under `(1 - k) + (2k - 1) * p`.

    Args:
        epsilon, sum_kl: As given to `randomize_labels`.
        from_logits: Whether predictions are logits. One column is binary; more are classes.
        negative_rate: The share of rows with randomised label 0 that were kept, if you down-sampled them.
    """

    def __init__(
        self,
        *,
        epsilon: float | None = None,
        sum_kl: float | None = None,
        from_logits: bool = False,
        negative_rate: float = 1.0,
        name: str = "debiased_crossentropy",
        **kwargs: Any,
    ) -> None:
        require_tensorflow()
        super().__init__(name=name, **kwargs)
        self.epsilon, self.from_logits = epsilon_from(epsilon, sum_kl), from_logits
        self.negative_rate = check_negative_rate(negative_rate)

    @tf.autograph.experimental.do_not_convert
    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        task = Task.of(y_pred.shape, multi_label=False)
        probabilities = task.probabilities(y_pred, self.from_logits)
        y, valid = task.class_numbers(y_true, y_pred)
        each = response_loss(
            probabilities, task.one_hot(y, probabilities.dtype), self.epsilon, self.negative_rate
        )
        return each[:, 0] * tf.cast(tf.where(valid, 1.0, float("nan")), each.dtype)

    def get_config(self) -> dict[str, Any]:
        own = {"epsilon": self.epsilon, "from_logits": self.from_logits, "negative_rate": self.negative_rate}
        return with_format({**super().get_config(), **own})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DebiasedCrossentropy":
        return cls(**read_format(config))
