"""Label DP in any pipeline: asking for reports in `tf.data`, and the loss that undoes their bias."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._saving import read_format, register, require_tensorflow, with_format
from tf_labelguard.guards._host import on_host, row_name_columns
from tf_labelguard.ops._errors import StepErrors, require
from tf_labelguard.privacy._account import Account
from tf_labelguard.privacy._cost import Cost, cap_for, epsilon_from
from tf_labelguard.privacy._opening import PathLike, open_account
from tf_labelguard.privacy._randomized_response import Mechanism, Reporter, redraw_rate
from tf_labelguard.privacy._rows import NEEDS_IDS, Rows
from tf_labelguard.privacy._tasks import LabelTask

# A key or an index of the features, or a function of them.
Entry = str | int | Callable[[Any], Any]
_NOT_RANDOMISED = (
    "DebiasedCrossentropy got a training batch with too few positives for labels randomised at its epsilon, "
    "and true labels would give themselves away. Train on the output of randomize_labels, with the same "
    "epsilon."
)
_SURPRISE = 30.0  # Randomised labels pass this in fewer than one batch in exp(30), by Chernoff's bound.


def reports_in_pipeline(
    reporter: Reporter,
    account: Account,
    cap: float,
    features: Any,
    labels: tf.Tensor,
    ids: Entry,
    users: Entry | None,
) -> tf.Tensor:
    """The report of each row of an element of a data set, for one label."""
    (classes,) = reporter.mechanism.classes
    numbers, valid = LabelTask(1, classes, classes > 2).class_numbers(labels)
    entries = {"ids": ids, "users": users}
    names = {
        role: at(features) if callable(at) else features[at] for role, at in entries.items() if at is not None
    }
    if isinstance(features, Mapping) and labels.shape.rank and labels.shape[0] != 1:
        names["features"] = {key: x for key, x in features.items() if x is not names["ids"]}

    def answer(arrays: dict[str, np.ndarray], is_valid: np.ndarray) -> list[np.ndarray]:
        if not is_valid:  # The check of the labels says why.
            return [np.zeros_like(arrays["labels"])]
        with account.locked():
            reports = reporter.reports(
                account, cap, arrays["labels"], Rows.named(arrays, len(arrays["labels"]))
            )
            account.sync()
        return [reports]

    columns = {"labels": numbers[:, None], **row_name_columns(names, numbers)}
    return tf.reshape(
        on_host(answer, columns, [valid], [tf.TensorSpec([None, 1], tf.int64)])[0], tf.shape(numbers)
    )


def report_loss(
    probabilities: tf.Tensor, reports: tf.Tensor, epsilon: float, negative_rate: float = 1.0
) -> tf.Tensor:
    """The negative log-likelihood of reports, given the true classes' `probabilities`.

    The last axis of both runs over the classes. `reports` is one-hot, or all 0 for a row that has none.
    `negative_rate` is the share of rows with the report 0 that were kept.
    """
    classes = probabilities.shape[-1]
    rate = redraw_rate(epsilon, classes)
    chances = (1 - rate) * probabilities + max(rate / classes, 1e-12)
    if negative_rate != 1:
        chances *= [negative_rate] + [1.0] * (classes - 1)
        chances /= tf.reduce_sum(chances, -1, keepdims=True)
    return -tf.reduce_sum(reports * tf.math.log(chances), -1)


def check_negative_rate(rate: float) -> float:
    if _checks.number("negative_rate", rate) > 1:
        raise ValueError(f"negative_rate is a share, so it must be at most 1, but is {rate!r}.")
    return float(rate)


def randomize_labels(
    *,
    epsilon: float | None = None,
    sum_kl: float | None = None,
    classes: int = 2,
    ids: Entry | None = None,
    key_file: PathLike | None = None,
    users: Entry | None = None,
    rows_per_user: int = 1,
    max_epsilon: float | None = None,
    task: str = "label",
    revision: int = 0,
    account_dir: PathLike | None = None,
) -> Callable[[Any, tf.Tensor], tuple[Any, tf.Tensor]]:
    """A function for `dataset.map` that randomises the label of `(features, label)`, batched or not.

    An ID's first report stands, and the key's account is charged. That is much faster on batches. Train on
    the result with `DebiasedCrossentropy`, at `epsilon / rows_per_user` if you give `users`.

    Args:
        epsilon, sum_kl, key_file, rows_per_user, max_epsilon, task, revision, account_dir: As for
            `LabelDP`, whose reports these equal. `key_file` is required.
        classes: How many values the label has. Labels are class numbers or one-hot rows of a batch.
        ids: The ID's key or index in the features, or a function of them. Required.
        users: The same for each row's user. It needs batches, from which it drops the rows beyond a user's
            `rows_per_user`.

    Example:
        orders = [f"order-{number}" for number in range(1000)]
        rows = tf.data.Dataset.from_tensor_slices(({"id": orders}, np.zeros(1000, "float32")))
        private = rows.batch(1000).map(lg.randomize_labels(epsilon=1, ids="id", key_file="labels.key"))
        _, reports = next(iter(private))
        assert 0.19 < np.mean(reports) < 0.35  # About 27% are flipped.
    """
    if ids is None or key_file is None:
        raise InputError(NEEDS_IDS)
    kind = LabelTask(1, _checks.count("classes", classes, least=2), classes > 2)
    mechanism = Mechanism(
        epsilon_from(epsilon, sum_kl), [kind], task, revision, rows_per_user, users is not None
    )
    cap, account = cap_for(Cost(mechanism.epsilon), max_epsilon), open_account(key_file, account_dir)
    reporter = Reporter(mechanism)

    @tf.autograph.experimental.do_not_convert
    def randomize(features: Any, labels: tf.Tensor) -> tuple[Any, tf.Tensor]:
        if users is not None and labels.shape.rank == 0:
            raise ValueError("With users=, rows are dropped from batches. Call batch before map.")
        reports = reports_in_pipeline(reporter, account, cap, features, labels, ids, users)
        y = tf.one_hot(reports, classes) if labels.shape[1:] == [classes] else reports
        y = tf.ensure_shape(tf.reshape(tf.cast(y, labels.dtype), tf.shape(labels)), labels.shape)
        if users is None:
            return features, y
        kept = tf.where(reports >= 0)[:, 0]
        return tf.nest.map_structure(lambda part: tf.gather(part, kept), (features, y))

    return randomize


def _look_randomised(labels: tf.Tensor, classes: int, epsilon: float) -> tf.Tensor:
    """Refuses class numbers among which too few are above 0."""
    least = max(redraw_rate(epsilon, classes) * (1 - 1 / classes), math.ulp(1.0))
    share = tf.reduce_mean(tf.cast(labels > 0, tf.float32))
    divergence = tf.math.xlogy(share, share / least) + tf.math.xlogy(1 - share, (1 - share) / (1 - least))
    plausible = ~((share < least) & (tf.cast(tf.size(labels), tf.float32) * divergence > _SURPRISE))
    if _compat.under_xla():
        return plausible
    with StepErrors().collecting() as checks:
        require(plausible, _NOT_RANDOMISED)
    with tf.control_dependencies(checks):
        return tf.identity(plausible)


@register
class DebiasedCrossentropy(keras.losses.Loss):
    """The cross-entropy of randomised labels, whose minimum predicts the *true* label's probability.

    For a binary label kept with probability k it is the likelihood under `(1 - k) + (2k - 1) * p`. It refuses
    to train on a batch that has too few positives to be randomised; under XLA its value is then NaN.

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
            raise ValueError(
                "lg.DebiasedCrossentropy is for Keras 3, and Keras 2 applies sample and class weights to it "
                "wrongly. Use lg.keras2.DebiasedCrossentropy."
            )
        return super().__call__(y_true, y_pred, sample_weight)

    @tf.autograph.experimental.do_not_convert
    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        task = LabelTask.of(y_pred.shape, multi_label=False)
        probabilities = task.probabilities(y_pred, self.from_logits)
        y, valid = task.class_numbers(y_true, y_pred)
        if _compat.tape_is_recording():  # Validation on true labels is fine.
            valid &= _look_randomised(y, task.classes, self.epsilon)
        each = report_loss(
            probabilities, task.one_hot(y, probabilities.dtype), self.epsilon, self.negative_rate
        )
        return each[:, 0] * tf.cast(tf.where(valid, 1.0, float("nan")), each.dtype)

    def get_config(self) -> dict[str, Any]:
        own = {"epsilon": self.epsilon, "from_logits": self.from_logits, "negative_rate": self.negative_rate}
        return with_format({**super().get_config(), **own})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DebiasedCrossentropy":
        return cls(**read_format(config))
