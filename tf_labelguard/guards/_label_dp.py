"""The guard whose shadow learns from randomised labels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._saving import register
from tf_labelguard.guards import _shadow
from tf_labelguard.guards._host import row_name_columns
from tf_labelguard.guards._keyed_guard import KeyedGuard
from tf_labelguard.guards._pipeline import Entry, check_negative_rate, report_loss, reports_in_pipeline
from tf_labelguard.guards._step_parts import Batches, Boundary, RowNames, Target
from tf_labelguard.guards._tensors import without_gradient
from tf_labelguard.ops._batch import widened
from tf_labelguard.ops._inputs import as_tensor, per_row
from tf_labelguard.privacy._account import Account
from tf_labelguard.privacy._cost import Cost, epsilon_from
from tf_labelguard.privacy._opening import PathLike
from tf_labelguard.privacy._randomized_response import Mechanism, Reporter, examples_by_look
from tf_labelguard.privacy._rows import Rows
from tf_labelguard.privacy._statement import PrivacyStatement
from tf_labelguard.privacy._tasks import LabelTask

_SETTINGS = ("epsilon", "rows_per_user", "negative_rate", "multi_label")
_ONE_BINARY_LABEL = [LabelTask(1, 2, False)]
_NOT_A_LAYER = (
    "LabelDP does not train as a layer of your own model, because it cannot see what else reaches the "
    'partner. Use lg.protect(model, cut=..., guard="label-dp:1", ids=..., key_file=...). For a stored model '
    "that has such a layer, call lg.migrations.to_protected(model)."
)


@register
class LabelDP(KeyedGuard):
    """Label differential privacy: all that the partner receives is epsilon-private in each label.

    The served head learns from true labels and gives the predictions. A shadow head learns from randomised
    labels and gives the partner's gradient. A binary label is kept with probability
    `e^epsilon / (1 + e^epsilon)`, which also bounds any attack's AUC on labels that features cannot predict.
    Each example is randomised once, so training needs its ID and `key_file`.

    Args:
        head: Only for `lg.ActiveParty(lg.LabelDP(head))`, whose shadow then reads all that the head reads.
        epsilon: The cost of a label, split evenly over the tasks. Smaller is safer.
        sum_kl: The same in the unit of `SumKLNoise`: `sum_kl = 2 * epsilon * tanh(epsilon / 2)`.
        key_file: The first training step creates it, and its account in the folder `<key_file>.account`.
            Keep both.
        account_dir: Another folder for the account, if the key's is read-only.
        max_epsilon: A step that would take a label's total above this is refused. By default, `epsilon`.
        task: Names the label. Models that share a key file but not their label need different names.
        revision: Another number randomises every label again, and spends epsilon again.
        rows_per_user: With `users=`, how many of a user's examples are reported, each at that share of
            epsilon. Later ones teach only the served head.
        negative_rate: The share of randomised negatives that `downsample` keeps.
        from_logits: What the head gives. By default it is read from its activation and the loss.
        multi_label: Whether each output column is its own binary task. By default, whether the loss is
            a binary cross-entropy.
        shadow: An untrained head of the same shapes, if `head` cannot be copied from its config.
        **kwargs: As for `Guard`.

    Example:
        model = keras.Sequential([keras.Input([4]), keras.layers.Dense(8, name="cut"), keras.layers.Dense(1)])
        guard = lg.LabelDP(epsilon=1, key_file="labels.key", max_epsilon=2)
        model = lg.protect(model, cut="cut", guard=guard, ids="id")
        assert guard.spent_epsilon == 0  # Until the first training step.
    """

    _remedy = "Lower epsilon."

    def __init__(
        self,
        head: keras.layers.Layer | None = None,
        *,
        epsilon: float | None = None,
        sum_kl: float | None = None,
        key_file: PathLike | None = None,
        account_dir: PathLike | None = None,
        max_epsilon: float | None = None,
        task: str = "label",
        revision: int = 0,
        rows_per_user: int = 1,
        negative_rate: float = 1.0,
        multi_label: bool | None = None,
        shadow: keras.layers.Layer | None = None,
        **kwargs: Any,
    ) -> None:
        epsilon = epsilon_from(epsilon, sum_kl)
        super().__init__(
            Cost(epsilon),
            key_file=key_file,
            account_dir=account_dir,
            max_epsilon=max_epsilon,
            task=task,
            revision=revision,
            **kwargs,
        )
        if head is not None and not isinstance(head, keras.layers.Layer):
            raise ValueError(f"head must be a Keras 3 layer or model, but is a {_checks.kind_of(head)}.")
        self._epsilon, self._rows_per_user = epsilon, _checks.count("rows_per_user", rows_per_user)
        self.negative_rate = check_negative_rate(negative_rate)
        self.multi_label = multi_label
        self.head = head
        if head is not None:
            self.shadow = _shadow.fresh_copy(head) if shadow is None else shadow
            _shadow.require_apart(head, self.shadow)
        elif shadow is not None:
            raise ValueError("shadow= goes with a head. Give it to lg.SplitModel, beside the head.")
        self._reporter: Reporter | None = None

    @property
    def epsilon(self) -> float:
        return self._epsilon

    @property
    def sum_kl(self) -> float:
        return 2 * self._epsilon * math.tanh(self._epsilon / 2)

    @property
    def rows_per_user(self) -> int:
        return self._rows_per_user

    def downsample(
        self, dataset: tf.data.Dataset, *, ids: Entry, users: Entry | None = None
    ) -> tf.data.Dataset:
        """Keeps `negative_rate` of the rows whose *report* is not 1, and all the others.

        Args:
            dataset: Unbatched `(features, label)` pairs, for one binary task.
            ids, users: Their keys or indices in the features, or functions of them.

        Returns:
            `(features, label, weight)`. The weights keep the served head calibrated, and are private.
        """
        spec, rate = dataset.element_spec, self.negative_rate
        if rate == 1:
            raise ValueError("downsample needs a negative_rate below 1. Give one, such as 0.1.")
        if not isinstance(spec, tuple) or len(spec) != 2 or spec[1].shape.num_elements() != 1:
            raise ValueError("downsample takes unbatched (features, label) pairs. Batch afterwards.")
        reporter, account = self._new_reporter(_ONE_BINARY_LABEL, users is not None), self._begin_training()

        @tf.autograph.experimental.do_not_convert
        def thin(features: Any, labels: tf.Tensor) -> Any:
            positive = (
                reports_in_pipeline(reporter, account, self.max_epsilon, features, labels, ids, users) == 1
            )
            keep = positive | (tf.random.uniform(tf.shape(positive)) < rate)
            rows = (features, labels, tf.where(positive, 1.0, 1 / rate))
            return tf.nest.map_structure(lambda x: tf.boolean_mask(x, keep), rows)

        return dataset.batch(4096).map(thin).unbatch()

    def connect(self, boundary: Boundary) -> None:
        super().connect(boundary)
        if self.head is not None:
            del self.head  # The model holds it.
            self.head = None

    def prepare(self, batches: Batches) -> None:
        if self.enabled and self._books.is_chief:
            self._begin_training()

    def _privatize(self, targets: Sequence[Target], row_names: RowNames) -> tuple[list[tf.Tensor], tf.Tensor]:
        tasks = [output.task for output in self._guarded(targets)]
        labels, valid = self._true_classes(targets)
        if self.negative_rate == 1:
            self._count_positives(tasks[0], labels[0])
        elif tasks != _ONE_BINARY_LABEL:
            raise ValueError("negative_rate needs a head with one binary output column. Leave it out.")
        matrix = tf.concat([tf.reshape(y, [-1, t.columns]) for t, y in zip(tasks, labels, strict=True)], 1)
        columns = {"labels": matrix, **row_name_columns(row_names, matrix)}
        if row_names.get("looks") is not None:
            columns["looks"] = per_row(
                as_tensor("looks", row_names["looks"]), matrix, "Give one look for each row."
            )
        reporter = self._new_reporter(tasks, "users" in columns or "user_numbers" in columns)

        def reports(account: Account, arrays: dict[str, np.ndarray]) -> np.ndarray:
            rows = Rows.named(arrays, len(arrays["labels"]))
            return reporter.reports(account, self.max_epsilon, arrays["labels"], rows, arrays.get("looks"))

        private, sendable = self._private_labels(
            reports, columns, valid, tf.TensorSpec(matrix.shape, tf.int64)
        )
        by_output = tf.split(private, [task.columns for task in tasks], axis=1)
        return [tf.reshape(part, [-1]) for part in by_output], sendable

    def _new_reporter(self, tasks: Sequence[LabelTask], by_user: bool) -> Reporter:
        mechanism = Mechanism(self._epsilon, tasks, self.task, self.revision, self._rows_per_user, by_user)
        self._reporter = Reporter(mechanism)
        return self._reporter

    def privacy_statement(self, *, positive_rate: float | None = None) -> PrivacyStatement:
        statement = super().privacy_statement(positive_rate=positive_rate)
        if self._reporter is None or (account := self._readable_account()) is None:
            return statement
        return replace(statement, examples_by_look=examples_by_look(account, self._reporter.mechanism))

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), **{name: getattr(self, name) for name in _SETTINGS}}
        if self.head is not None:
            config |= {n: keras.saving.serialize_keras_object(getattr(self, n)) for n in ("head", "shadow")}
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> KeyedGuard:
        heads: dict[str, Any] = {
            n: keras.saving.deserialize_keras_object(config[n]) for n in ("head", "shadow") if n in config
        }
        return super().from_config({**config, **heads})

    def _describe(self) -> str:
        text = f"label differential privacy by randomised response, with epsilon {self._epsilon:g}"
        return text if self._rows_per_user == 1 else f"{text} shared by {self._rows_per_user} examples a user"

    def _task(self, shape: tf.TensorShape, binary_loss: bool | None) -> LabelTask:
        return super()._task(shape, binary_loss if self.multi_label is None else self.multi_label)

    def _row_losses(
        self, task: LabelTask, probabilities: tf.Tensor, private: tf.Tensor, tasks: int
    ) -> tf.Tensor:
        epsilon = self._epsilon / self._rows_per_user / tasks
        return report_loss(
            probabilities, task.one_hot(private, probabilities.dtype), epsilon, self.negative_rate
        )

    # Stored models may hold this guard as a layer around their head. They load and predict.

    def build(self, inputs_shape: Any) -> None:
        """The heads are built by the first call, which knows the inputs' types too."""

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The cut's mask goes to the head, whose outputs have none."""

    def compute_output_spec(
        self, inputs: Any, labels: Any = None, ids: Any = None, training: Any = None
    ) -> Any:
        def spec(x: keras.KerasTensor) -> keras.KerasTensor:
            return keras.KerasTensor(x.shape, "float64" if x.dtype == "float64" else "float32")

        return keras.tree.map_structure(spec, self._built_head(inputs)(inputs))

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any, labels: Any = None, ids: Any = None, training: Any = None) -> Any:
        head = self._built_head(inputs)
        if self.enabled:
            if tf.is_tensor(training) or training or _compat.tape_is_recording():
                raise InputError(_NOT_A_LAYER)
            inputs = without_gradient(inputs, _NOT_A_LAYER)
        return tf.nest.map_structure(widened, head(inputs, **_compat.training_option(head, training)))

    def _built_head(self, inputs: Any) -> keras.layers.Layer:
        if self.head is None:
            raise InputError(_NOT_A_LAYER)
        for layer in (self.head, self.shadow):
            if not layer.built:
                with tf.init_scope():
                    layer(keras.tree.map_structure(_symbolic, inputs))
        return self.head


def _symbolic(x: tf.Tensor) -> keras.KerasTensor:
    return keras.KerasTensor([None, *x.shape[1:]], x.dtype)
