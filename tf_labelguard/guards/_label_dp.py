"""The guard with a proof."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard._base._saving import read_format, register
from tf_labelguard.guards import _routes, _shadow, _supervisor
from tf_labelguard.guards._guard import FitWatch
from tf_labelguard.guards._label_dp_step import BareStep
from tf_labelguard.guards._passes import PassWatch
from tf_labelguard.guards._shadow_guard import GuardedOutput, ShadowGuard
from tf_labelguard.guards._step_parts import Boundary, Target
from tf_labelguard.guards._tensors import is_float
from tf_labelguard.ops._path import active_path
from tf_labelguard.ops._response import epsilon_from, warn_if_weak
from tf_labelguard.ops._response import loss as response_loss
from tf_labelguard.privacy._accountant import Accountant
from tf_labelguard.privacy._keyring import Keyring
from tf_labelguard.privacy._pipeline import Ids, check_negative_rate, downsample
from tf_labelguard.privacy._randomized_response import RandomizedResponse
from tf_labelguard.privacy._randomizer import Mechanism
from tf_labelguard.privacy._statement import PrivacyStatement
from tf_labelguard.privacy._tasks import LabelTask, widened

_LEDGER_IDS = 250_000  # It sizes a table in a bare layer's weights, so stored weights depend on it.
_SETTINGS = (
    *("epsilon", "key_file", "max_epsilon", "task", "revision", "ledger_ids"),
    *("negative_rate", "from_logits", "multi_label"),
)
_NO_KEY_FILE = "Without key_file, only this model's own draws are counted, and not those of other runs."
_NO_IDS = "Without ids=, a pass holds each example at most once."
_WITH_IDS = "Each example keeps its ID, and every run that uses the key also uses its account folder."


@register
class LabelDP(ShadowGuard):
    """Label differential privacy: all that the partner receives is epsilon-private in each label.

    The served head learns from true labels and gives the predictions. A shadow head learns from randomised
    labels and gives the partner's gradient. A binary label is kept with probability
    `e^epsilon / (1 + e^epsilon)`, which also bounds any attack's AUC on labels that features cannot predict.
    With IDs each label is randomised once. Without, each pass over the data spends epsilon again.

    For `lg.protect`, leave out `head`. As a bare layer it wraps the head: call it on the cut, or on a list
    that starts with the cut and holds your own features too. Labels then come from `with_labels` or
    `labels=`, and it sees no tensor but those.

    Args:
        head: A layer or model that gives logits or probabilities, in one output or several.
        epsilon: The privacy cost of randomising a label once, split evenly over the tasks.
            Smaller is safer.
        sum_kl: The same in the unit of `SumKLNoise`: `sum_kl = 2 * epsilon * tanh(epsilon / 2)`.
        key_file: Where the secret for `ids=` lives. The first training step creates it, and keeps the
            account in the folder `<key_file>.account`. Keep both.
        account_dir: Another folder for the account, if the key's is read-only.
        max_epsilon: A step that would take the total above this is refused.
        task: Names the label. Models that share a key file but not their label need different names.
        revision: Another number randomises every label again, and spends epsilon again.
        ledger_ids: Set it to 0 only if an ID's label never changes. First reports are then not kept, and
            nothing checks it.
        negative_rate: The share of randomised negatives that `downsample` keeps.
        distance_correlation: The weight of a penalty on what the cut itself tells of the randomised label.
        from_logits: What the head gives. By default it is read from its activation and the loss.
        multi_label: Whether each output column is its own binary task. By default, whether the loss is
            a binary cross-entropy.
        shadow: An untrained head of the same shapes, if `head` cannot be copied from its config.
        enabled: False leaves the plain head.
        path: "auto", "native" or "portable".
        seed: Stands in for every key, so only for tests and experiments. It is never saved.

    Example:
        model = keras.Sequential([keras.Input([4]), keras.layers.Dense(8, name="cut"), keras.layers.Dense(1)])
        guard = lg.LabelDP(epsilon=1, key_file="labels.key", max_epsilon=2)
        model = lg.protect(model, cut="cut", guard=guard, ids="id")
        assert guard.spent_epsilon == 0  # Until the first training step.

        # As a bare layer, around the head:
        cut, ids = keras.Input([8]), keras.Input([], dtype="int64")
        logit = lg.LabelDP(keras.layers.Dense(1), epsilon=1, key_file="other.key")(cut, ids=ids)
    """

    def __init__(
        self,
        head: keras.layers.Layer | None = None,
        *,
        epsilon: float | None = None,
        sum_kl: float | None = None,
        key_file: str | os.PathLike[str] | None = None,
        account_dir: str | os.PathLike[str] | None = None,
        max_epsilon: float | None = None,
        task: str = "label",
        revision: int = 0,
        ledger_ids: int | None = None,
        negative_rate: float = 1.0,
        distance_correlation: float = 0.0,
        from_logits: bool | None = None,
        multi_label: bool | None = None,
        shadow: keras.layers.Layer | None = None,
        enabled: bool = True,
        path: str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        options = {**kwargs, "dtype": "float32", "distance_correlation": distance_correlation}
        super().__init__(enabled=enabled, path=path, seed=seed, **options)
        if head is not None and not isinstance(head, keras.layers.Layer):
            raise ValueError(f"head must be a Keras 3 layer or model, but is a {_checks.kind_of(head)}.")
        self._epsilon = epsilon_from(epsilon, sum_kl)
        warn_if_weak(self._epsilon, 2)
        if max_epsilon is not None and _checks.number("max_epsilon", max_epsilon) < self._epsilon:
            raise ValueError(
                f"max_epsilon must be at least epsilon, {self._epsilon:g}, but is {max_epsilon}."
            )
        keyring = Keyring(key_file, account_dir, self._runtime.seed)
        self._task_name, self._revision = str(task), _checks.count("revision", revision, least=0)
        if ledger_ids is None:
            ledger_ids = _LEDGER_IDS if keyring.lasts or head is None else 0
        self.ledger_ids = _checks.count("ledger_ids", ledger_ids, least=0)
        self.negative_rate = check_negative_rate(negative_rate)
        self.from_logits, self.multi_label = from_logits, multi_label
        self.head = head
        if head is not None:
            self.shadow = _shadow.fresh_copy(head) if shadow is None else shadow
            _shadow.require_apart(head, self.shadow)
        elif shadow is not None:
            raise ValueError("shadow= goes with a head. Give it to lg.SplitModel, beside the head.")
        self.accountant = Accountant(0 if head is None else self.ledger_ids, max_epsilon)
        self._source = RandomizedResponse(keyring, self.accountant, self.ledger_ids)
        if head is not None:
            self._spent = _supervisor.SpentEpsilon(self, self.accountant.total)
        self._optimizer: Any = lambda: None

    @property
    def epsilon(self) -> float:
        return self._epsilon

    @property
    def sum_kl(self) -> float:
        return 2 * self._epsilon * math.tanh(self._epsilon / 2)

    @property
    def max_epsilon(self) -> float | None:
        return self.accountant.cap

    @property
    def task(self) -> str:
        return self._task_name

    @property
    def revision(self) -> int:
        return self._revision

    @property
    def key_file(self) -> Any:
        return self._source.keyring.key_file

    @key_file.setter
    def key_file(self, path: str | os.PathLike[str] | None) -> None:
        self._source.keyring.key_file = None if path is None else os.path.abspath(path)

    @property
    def account_dir(self) -> str | None:
        return self._source.keyring.account_dir

    @property
    def wrapped_head(self) -> keras.layers.Layer | None:
        return self.head

    @property
    def spent_epsilon(self) -> float:
        """The total so far for the most exposed example, over all runs and models that use the key."""
        self._source.exchange()
        self._source.spent()
        return self.accountant.account.total().stated_epsilon

    def new_pass(self) -> None:
        """Without IDs, call this before each pass of a custom loop. Otherwise every step counts as a pass."""
        self._source.check_new_pass(self._epsilon)
        self.accountant.declare_pass()

    def attach(self, optimizer: keras.optimizers.Optimizer) -> "LabelDP":
        """Names a custom loop's optimizer before the first step, so that its loss scale is applied."""
        _routes.check_optimizer(optimizer, self.trainable_variables)
        self._optimizer = lambda: optimizer
        return self

    def downsample(self, dataset: tf.data.Dataset, *, ids: Ids) -> tf.data.Dataset:
        """Keeps `negative_rate` of the rows whose *randomised* label is 0, and all the others.

        Args:
            dataset: Unbatched `(features, label)` pairs, for one binary task.
            ids: The ID's key or index in the features, or a function of them.

        Returns:
            `(features, label, weight)`. The weights keep the served head calibrated.
        """
        if self.negative_rate == 1:
            raise ValueError("downsample needs a negative_rate below 1. Give one, such as 0.1.")
        if not self._source.keyring.lasts:
            raise ValueError("downsample needs the same draw each time. Give LabelDP a key_file.")
        self._source.open()
        mechanism = Mechanism(self._epsilon, (LabelTask(1, 2, False),), self._task_name, self._revision)
        return downsample(dataset, self._source, mechanism, ids, self.negative_rate)

    def connect(self, boundary: Boundary) -> None:
        super().connect(boundary)
        if not self._reads_like_the_head and self.head is not None:
            del self.head, self._spent  # The model holds the head, and logs epsilon.
            self.head = None
        self._source.uses_ids |= "ids" in boundary.row_names
        if self.enabled and "ids" in boundary.row_names and not self._source.keyring.lasts:
            warnings.warn(
                "Without key_file= the key ends with this process, so each run spends epsilon again and "
                "does not count the others. Name a key_file.",
                stacklevel=2,
            )

    def admit(self, targets: Sequence[Target], row_names: Mapping[str, Any]) -> Any:
        if not self.enabled:
            return ()
        if not self.accountant.has_trained():
            _shadow.clear_priors(self.shadow)
        ids, looks = row_names.get("ids"), row_names.get("looks")
        if ids is None and (self.key_file is not None or looks is not None):
            raise ValueError("key_file= and looks= need ids=, which names each example. Give it too.")
        return self._reports(self._guarded(targets), *self._true_classes(targets), ids, looks)

    def watch_fit(self, *, may_repeat: bool, backup_dir: str | None) -> FitWatch:
        if not self.enabled:
            return FitWatch(self)
        return PassWatch(self, self._source, self._epsilon, may_repeat=may_repeat, backup_dir=backup_dir)

    def check(self) -> None:
        """Also records the first reports of a step that ran under XLA."""
        self._source.exchange()
        super().check()

    def remedy(self, attack: str) -> str:
        return "Lower epsilon." if self.enabled else super().remedy(attack)

    def privacy_statement(self, *, positive_rate: float | None = None) -> PrivacyStatement:
        statement = super().privacy_statement(positive_rate=positive_rate)
        if not self.enabled:
            return statement
        self._source.exchange()
        self._source.spent()
        account = self.accountant.account
        assumptions = [_WITH_IDS if self._source.uses_ids else _NO_IDS, *account.notes()]
        assumptions += [_NO_KEY_FILE] * (self.key_file is None)
        return replace(
            statement.with_cost(account.total()),
            examples_by_look=self._source.examples_by_look(),
            assumptions=(*statement.assumptions, *assumptions),
        )

    def running_state(self) -> dict[str, np.ndarray]:
        self.accountant.prepare_to_save()
        return super().running_state()

    def restore_running_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().restore_running_state(state)
        self.accountant.settle_if_training()

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), **{name: getattr(self, name) for name in _SETTINGS}}
        if self.account_dir is not None:
            config["account_dir"] = self.account_dir
        if self.head is not None:
            config |= {n: keras.saving.serialize_keras_object(getattr(self, n)) for n in ("head", "shadow")}
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "LabelDP":
        heads: dict[str, Any] = {
            n: keras.saving.deserialize_keras_object(config[n]) for n in ("head", "shadow") if n in config
        }
        return cls(**{**read_format(config), **heads})

    def _describe(self) -> str:
        return (
            f"label differential privacy by randomised response, with epsilon {self._epsilon:g} for each draw"
        )

    @property
    def _sum_kl(self) -> float:
        return self.sum_kl

    def _task(self, shape: tf.TensorShape, binary_loss: bool | None) -> LabelTask:
        return super()._task(shape, binary_loss if self.multi_label is None else self.multi_label)

    def _from_logits(self, scores: tf.Tensor, loss_from_logits: bool | None) -> bool:
        return (
            super()._from_logits(scores, loss_from_logits) if self.from_logits is None else self.from_logits
        )

    def _row_losses(
        self, task: LabelTask, probabilities: tf.Tensor, private: tf.Tensor, tasks: int
    ) -> tf.Tensor:
        reports = task.one_hot(private, probabilities.dtype)
        return response_loss(probabilities, reports, self._epsilon / tasks, self.negative_rate)

    def _reports(
        self,
        outputs: Sequence[GuardedOutput],
        labels: Sequence[tf.Tensor],
        valid: tf.Tensor,
        ids: Any,
        looks: Any,
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        """The randomised labels, and whether they are paid for and may be used."""
        tasks, path = tuple(output.task for output in outputs), active_path(self._wanted_path)
        if self.negative_rate != 1 and tasks != (LabelTask(1, 2, False),):
            raise ValueError("negative_rate needs a head with one binary output column. Leave it out.")
        mechanism = Mechanism(self._epsilon, tasks, self._task_name, self._revision)
        if self.negative_rate == 1:
            self._count_positives(tasks[0], labels[0])
        if ids is None:
            return self._source.fresh(mechanism, labels, valid, self._key(path), path)
        return self._source.keyed(mechanism, labels, valid, ids, looks, path)

    def build(self, inputs_shape: Any) -> None:
        """The heads are built by the first call, which knows the inputs' types too."""

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The cut's mask goes to the heads. Their outputs have none."""

    def compute_output_spec(
        self, inputs: Any, labels: Any = None, ids: Any = None, training: Any = None
    ) -> Any:
        self._check_ids(ids)
        self._build_heads(inputs)

        def spec(x: keras.KerasTensor) -> keras.KerasTensor:
            return keras.KerasTensor(x.shape, "float64" if x.dtype == "float64" else "float32")

        return keras.tree.map_structure(spec, self._bare_head(inputs))

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any, labels: Any = None, ids: Any = None, training: Any = None) -> Any:
        self._build_heads(inputs)
        if self.enabled and self._will_train(training):
            self._check_ids(ids)
            if not is_float(tf.nest.flatten(inputs)[0]):
                raise ValueError("LabelDP's first input must be the cut, as a dense float tensor.")
            _shadow.require_apart(self._bare_head, self.shadow)
            if not self.accountant.has_trained():
                _shadow.clear_priors(self.shadow)
            for index, x in enumerate(filter(tf.is_tensor, tf.nest.flatten(inputs))):
                name = f"input {index}" if index else "cut"
                self._runtime.bare_tensors[name] = tf.TensorSpec(x.shape, x.dtype)
            _supervisor.follow(self)
            return BareStep(self, inputs, labels, ids, training).outputs
        if self.enabled:
            inputs = tf.nest.map_structure(lambda x: self._for_inference(x) if is_float(x) else x, inputs)
        outputs = self._bare_head(inputs, **_compat.training_option(self._bare_head, training))
        return tf.nest.map_structure(widened, outputs)

    @property
    def _bare_head(self) -> keras.layers.Layer:
        if self.head is None:
            raise ValueError("This LabelDP has no head to call. Give it one, or pass it to lg.protect.")
        return self.head

    def _build_heads(self, inputs: Any) -> None:
        def spec(x: Any) -> keras.KerasTensor:
            return keras.KerasTensor([None, *x.shape[1:]], x.dtype)

        for layer in (self._bare_head, self.shadow):
            if not layer.built:
                with tf.init_scope():
                    layer(keras.tree.map_structure(spec, inputs))

    def _check_ids(self, ids: Any) -> None:
        if self._runtime.seed is None and (ids is None) != (self.key_file is None):
            raise ValueError(
                "ids= and key_file= go together: with both, each label is randomised once. Give both, or "
                "neither and pay epsilon for each pass."
            )

    def _loss_scale(self) -> tuple[tf.Tensor, bool]:
        """The factor on the loss, and whether an overflow would skip the step.

        It comes from the optimizer. The gradient from above holds it too, but mixed with true labels.
        """
        optimizer = self._optimizer()
        if step := _compat.running(keras.Model, ("train_step",)):
            optimizer = optimizer or getattr(step["self"], "optimizer", None)
            _routes.check_optimizer(optimizer, step["self"].trainable_variables)
        half = any(layer.compute_dtype == "float16" for layer in _compat.all_layers(self._bare_head))
        if half and optimizer is None:
            warnings.warn(
                "LabelDP does not know this loop's loss scale. Call guard.attach(optimizer) before training.",
                RuntimeWarning,
                stacklevel=2,
            )
        scale = tf.constant(1 / tf.distribute.get_strategy().num_replicas_in_sync)
        skips_steps = half or isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        return (scale if optimizer is None else optimizer.scale_loss(scale)), skips_steps
