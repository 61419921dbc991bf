"""Label DP's reports as tensors: asking for them in an input pipeline, and their likelihood."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks
from tf_labelguard.guards._host import on_host, row_name_columns
from tf_labelguard.privacy._account import Account
from tf_labelguard.privacy._randomized_response import Reporter, redraw_rate
from tf_labelguard.privacy._rows import Rows
from tf_labelguard.privacy._tasks import LabelTask

# A key or an index of the features, or a function of them.
Entry = str | int | Callable[[Any], Any]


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
