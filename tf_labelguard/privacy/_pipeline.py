"""The plain pieces, for any pipeline: randomising in `tf.data`, and the loss that undoes its bias."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard._base._saving import read_format, register, require_tensorflow, with_format
from tf_labelguard.ops._keys import secret_key
from tf_labelguard.ops._path import active_path
from tf_labelguard.ops._response import epsilon_from, warn_if_weak
from tf_labelguard.ops._response import loss as response_loss
from tf_labelguard.privacy._accountant import Accountant
from tf_labelguard.privacy._keyring import Keyring
from tf_labelguard.privacy._plausibility import warn_unless_randomised
from tf_labelguard.privacy._randomized_response import RandomizedResponse
from tf_labelguard.privacy._randomizer import Mechanism
from tf_labelguard.privacy._tasks import LabelTask

Ids = str | int | Callable[[Any], Any]


def check_negative_rate(rate: float) -> float:
    if _checks.number("negative_rate", rate) > 1:
        raise ValueError(f"negative_rate is a share, so it must be at most 1, but is {rate!r}.")
    return float(rate)


def _keyed_reports(
    source: RandomizedResponse, mechanism: Mechanism, ids: Ids, features: Any, labels: Any
) -> tf.Tensor:
    y, valid = mechanism.tasks[0].class_numbers(labels)
    given = ids(features) if callable(ids) else features[ids]
    (reports,), _ = source.keyed(mechanism, [y], valid, given, None, active_path(), marks_weights=False)
    return reports


def randomize_labels(
    *,
    epsilon: float | None = None,
    sum_kl: float | None = None,
    classes: int = 2,
    ids: Ids | None = None,
    key_file: str | os.PathLike[str] | None = None,
    task: str = "label",
    revision: int = 0,
    account_dir: str | os.PathLike[str] | None = None,
    ledger_ids: int | None = None,
) -> Callable[[Any, tf.Tensor], tuple[Any, tf.Tensor]]:
    """A function for `dataset.map` that randomises the label of `(features, label)`, batched or not.

    With a key, an ID's first report stands and the key's account is charged. That is much faster on
    batches. Train on the result with `DebiasedCrossentropy`.

    Args:
        epsilon, sum_kl, key_file, task, revision, account_dir, ledger_ids: As for `LabelDP`, whose draws
            these equal.
        classes: How many values the label has. Labels are class numbers or one-hot rows of a batch.
        ids: The ID's key or index in the features, or a function of them. Without it every pass draws
            afresh and spends epsilon again.

    Example:
        rows = tf.data.Dataset.from_tensor_slices(({"id": np.arange(1000)}, np.zeros(1000, "float32")))
        private = rows.batch(1000).map(lg.randomize_labels(epsilon=1, ids="id", key_file="labels.key"))
        _, reports = next(iter(private))
        assert 0.19 < np.mean(reports) < 0.35  # About 27% are flipped.
    """
    kind = LabelTask(1, _checks.count("classes", classes, least=2), classes > 2)
    revision = _checks.count("revision", revision, least=0)
    mechanism = Mechanism(epsilon_from(epsilon, sum_kl), (kind,), task, revision)
    warn_if_weak(mechanism.epsilon, classes)
    if (ids is None) != (key_file is None):
        raise ValueError("ids= and key_file= go together: with both, each label is randomised once.")
    source = RandomizedResponse(Keyring(key_file, account_dir), Accountant(0, None), ledger_ids)
    if ids is None:
        warnings.warn("Without ids=, each pass over this dataset spends epsilon again.", stacklevel=2)
    else:
        source.open()

    @tf.autograph.experimental.do_not_convert
    def randomize(features: Any, labels: tf.Tensor) -> tuple[Any, tf.Tensor]:
        if ids is None:
            path = active_path()
            (y,) = mechanism.randomize_afresh([kind.class_numbers(labels)[0]], secret_key(path), path)
        else:
            y = _keyed_reports(source, mechanism, ids, features, labels)
        y = tf.one_hot(y, classes) if labels.shape[1:] == [classes] else y
        return features, tf.ensure_shape(tf.reshape(tf.cast(y, labels.dtype), tf.shape(labels)), labels.shape)

    return randomize


def downsample(
    dataset: tf.data.Dataset, source: RandomizedResponse, mechanism: Mechanism, ids: Ids, rate: float
) -> tf.data.Dataset:
    spec = dataset.element_spec
    if not isinstance(spec, tuple) or len(spec) != 2 or spec[1].shape.num_elements() != 1:
        raise ValueError("downsample takes unbatched (features, label) pairs. Batch afterwards.")

    @tf.autograph.experimental.do_not_convert
    def thin(features: Any, labels: tf.Tensor) -> Any:
        positive = _keyed_reports(source, mechanism, ids, features, labels) == 1
        keep = positive | (tf.random.uniform(tf.shape(positive), seed=source.keyring.seed) < rate)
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
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        if _compat.keras_2_caller() is not None:
            # Only a warning, since Keras 2 models train on it correctly as long as they use no weights.
            warnings.warn(
                "lg.DebiasedCrossentropy is for Keras 3, and Keras 2 applies sample and class weights to it "
                "wrongly. Use lg.keras2.DebiasedCrossentropy.",
                RuntimeWarning,
                stacklevel=2,
            )
        return super().__call__(y_true, y_pred, sample_weight)

    @tf.autograph.experimental.do_not_convert
    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        task = LabelTask.of(y_pred.shape, multi_label=False)
        probabilities = task.probabilities(y_pred, self.from_logits)
        y, valid = task.class_numbers(y_true, y_pred)
        warn_unless_randomised(y, task.classes, self.epsilon)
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
