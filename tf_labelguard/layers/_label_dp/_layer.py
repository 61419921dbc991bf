"""The guard with a proof."""

import math
import os
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard import _checks
from tf_labelguard._saving import read_format, register
from tf_labelguard.layers import _handoff
from tf_labelguard.layers._guard import Guard
from tf_labelguard.layers._label_dp import _accountant, _key_file, _pipeline, _shadow, _side_doors
from tf_labelguard.layers._label_dp._randomizer import Key, Mechanism, fingerprint
from tf_labelguard.layers._label_dp._step import Step, is_float
from tf_labelguard.layers._label_dp._supervisor import SpentEpsilon
from tf_labelguard.layers._label_dp._tasks import Task, widened
from tf_labelguard.ops.internal import epsilon_from, seeded_words, warn_if_weak

_LEDGER_IDS = 250_000
_SETTINGS = (
    *("epsilon", "key_file", "max_epsilon", "task", "revision", "ledger_ids"),
    *("negative_rate", "from_logits", "multi_label"),
)


@register
class LabelDP(Guard):
    """Wraps the label holder's head, so that all it sends down is epsilon-private in each label.

    The head learns from true labels and gives the layer's output. A shadow head learns from randomised
    labels and gives the gradient of every input. A binary label is kept with probability
    `e^epsilon / (1 + e^epsilon)`, which also bounds any attack's AUC on labels that features cannot predict.

    Call it on the cut, or on a list that starts with the cut and holds your own features too. Labels come
    from `with_labels` or `labels=`. With `ids=` each label is randomised once. Without, each pass over the
    data spends epsilon again. The total is logged as `epsilon`.

    Args:
        head: A layer or model that gives logits or probabilities, in one output or several.
        epsilon: The budget of one draw, split evenly over the tasks. Smaller is safer.
        sum_kl: The same in the unit of `SumKLNoise`: `sum_kl = 2 * epsilon * tanh(epsilon / 2)`.
        key_file: Where the secret for `ids=` lives. The first training step creates it. Keep it.
        max_epsilon: A step that would take the total above this is refused.
        task: Names the label. Models that share a key file but not their label need different names.
        revision: Raise it after labels were updated. Every label is then drawn, and charged, anew.
        ledger_ids: How many IDs to watch for changed labels, at 26 bytes each: 250,000 by default. With
            more IDs the accountant assumes a change. 0 is your word that no label changes.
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
        logit = lg.LabelDP(head, epsilon=1, key_file="labels.key")([cut, own_features], ids=example_ids)
    """

    def __init__(
        self,
        head: keras.layers.Layer,
        *,
        epsilon: float | None = None,
        sum_kl: float | None = None,
        key_file: str | os.PathLike[str] | None = None,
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
        if not isinstance(head, keras.layers.Layer):
            raise ValueError(f"head must be a Keras layer or model, but is a {type(head).__name__}.")
        self._epsilon = epsilon_from(epsilon, sum_kl)
        warn_if_weak(self._epsilon, 2)
        if max_epsilon is not None and _checks.number("max_epsilon", max_epsilon) < self._epsilon:
            raise ValueError(
                f"max_epsilon must be at least epsilon, {self._epsilon:g}, but is {max_epsilon}."
            )
        if key_file is not None and seed is not None:
            raise ValueError("seed stands in for key_file. Give only one of them.")
        self.key_file = None if key_file is None else os.path.abspath(key_file)
        self._task, self._revision = str(task), _checks.count("revision", revision, least=0)
        if ledger_ids is None:
            ledger_ids = 0 if key_file is None and seed is None else _LEDGER_IDS
        self.ledger_ids = _checks.count("ledger_ids", ledger_ids, least=0)
        self.negative_rate = _pipeline.check_negative_rate(negative_rate)
        self.from_logits, self.multi_label = from_logits, multi_label
        self.head, self.shadow = head, _shadow.fresh_copy(head) if shadow is None else shadow
        _shadow.require_apart(self.head, self.shadow)
        self.accountant = _accountant.Accountant(self.ledger_ids, max_epsilon)
        self._spent = SpentEpsilon(self)
        self._uses_ids = key_file is not None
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
        return self._task

    @property
    def revision(self) -> int:
        return self._revision

    @property
    def spent_epsilon(self) -> float:
        """The total so far for the most exposed example, over all passes, changed labels and settings."""
        return float(_accountant.read(self.accountant.total))

    def new_pass(self) -> None:
        """Without IDs, call this before each pass of a custom loop. Otherwise every step counts as a pass."""
        if self._uses_ids:
            self._secret()
        elif not self.accountant.allows(self.spent_epsilon + self._epsilon) and self._runtime.seed is None:
            raise ValueError(_accountant.over_cap(self.accountant.cap or 0))
        self.accountant.declare_pass(True)

    def attach(self, optimizer: keras.optimizers.Optimizer) -> "LabelDP":
        """Names a custom loop's optimizer before the first step, so that its loss scale is applied."""
        _side_doors.check_optimizer(optimizer)
        self._optimizer = lambda: optimizer
        return self

    def downsample(self, dataset: tf.data.Dataset, *, ids: _pipeline.Ids) -> tf.data.Dataset:
        """Keeps `negative_rate` of the rows whose *randomised* label is 0, and all the others.

        Args:
            dataset: Unbatched `(features, label)` pairs, for one binary task.
            ids: The ID's key or index in the features, or a function of them.

        Returns:
            `(features, label, weight)`. The weights keep the served head calibrated.
        """
        if self.negative_rate == 1 or self.ledger_ids:
            raise ValueError(
                "downsample needs a negative_rate below 1, and ledger_ids=0, since no ledger can see the "
                "rows that it drops. Raise revision= whenever labels are updated."
            )
        mechanism = Mechanism(self._epsilon, (Task(1, 2, False),), self._task, self._revision)
        key = Key(self._secret(), mechanism)
        return _pipeline.downsample(dataset, mechanism, key, ids, self.negative_rate, self._runtime.seed)

    def get_config(self) -> dict[str, Any]:
        heads = {
            name: keras.saving.serialize_keras_object(getattr(self, name)) for name in ("head", "shadow")
        }
        return {**super().get_config(), **heads, **{name: getattr(self, name) for name in _SETTINGS}}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "LabelDP":
        heads = {name: keras.saving.deserialize_keras_object(config[name]) for name in ("head", "shadow")}
        return cls(**{**read_format(config), **heads})

    def build(self, inputs_shape: Any) -> None:
        """The heads are built by the first call, which knows the inputs' types too."""

    def compute_output_spec(
        self, inputs: Any, labels: Any = None, ids: Any = None, training: Any = None
    ) -> Any:
        self._check_ids(ids)
        self._build_heads(inputs)

        def spec(x: keras.KerasTensor) -> keras.KerasTensor:
            return keras.KerasTensor(x.shape, "float64" if x.dtype == "float64" else "float32")

        return keras.tree.map_structure(spec, self.head(inputs))

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any, labels: Any = None, ids: Any = None, training: Any = None) -> Any:
        self._build_heads(inputs)
        if self.enabled and self._will_train(training):
            self._check_ids(ids)
            if not is_float(tf.nest.flatten(inputs)[0]):
                raise ValueError("LabelDP's first input must be the cut, as a dense float tensor.")
            _shadow.require_apart(self.head, self.shadow)
            if not self.spent_epsilon:
                _shadow.clear_priors(self.shadow)
            return Step(self, inputs, labels, ids, training).outputs
        if self.enabled:
            inputs = tf.nest.map_structure(lambda x: self._for_inference(x) if is_float(x) else x, inputs)
        return tf.nest.map_structure(widened, self.head(inputs, **self._call_options(self.head, training)))

    def _build_heads(self, inputs: Any) -> None:
        def spec(x: Any) -> keras.KerasTensor:
            return keras.KerasTensor([None, *x.shape[1:]], x.dtype)

        for layer in (self.head, self.shadow):
            if not layer.built:
                with tf.init_scope():
                    layer(keras.tree.map_structure(spec, inputs))

    @staticmethod
    def _call_options(layer: keras.layers.Layer, training: Any) -> dict[str, Any]:
        return {"training": training} if layer._call_has_training_arg else {}

    def _check_ids(self, ids: Any) -> None:
        if self._runtime.seed is not None:
            self._uses_ids = ids is not None
        elif (ids is None) != (self.key_file is None):
            raise ValueError(
                "ids= and key_file= go together: with both, each label is randomised once. Give both, or "
                "neither and pay epsilon for each pass."
            )

    def _secret(self) -> bytes:
        if self._runtime.seed is not None:
            return seeded_words(self._runtime.seed, replica=0).tobytes()
        if self.key_file is None:
            raise ValueError("This needs the same draw each time. Give LabelDP a key_file.")
        known = _accountant.read(self.accountant.state)[_accountant.KEY]
        secret = _key_file.load(self.key_file, may_create=not known)
        if known and known != fingerprint(secret):
            raise ValueError(_accountant.OTHER_KEY)
        return secret

    def _keyed(self, mechanism: Mechanism) -> tuple[Key, int]:
        def make() -> tuple[Key, int]:
            secret = self._secret()
            return Key(secret, mechanism), fingerprint(secret)

        keyed: tuple[Key, int] = self._runtime.cells.get((mechanism, self.key_file), make)
        return keyed

    def _mechanism(self, scores: Sequence[tf.Tensor], claims: Sequence[_handoff.Claim]) -> Mechanism:
        tasks = [
            Task.of(x.shape, self._is_multi_label(claim)) for x, claim in zip(scores, claims, strict=True)
        ]
        if self.negative_rate != 1 and tasks != [Task(1, 2, False)]:
            raise ValueError("negative_rate needs a head with one binary output column. Leave it out.")
        return Mechanism(self._epsilon, tuple(tasks), self._task, self._revision)

    def _is_multi_label(self, claim: _handoff.Claim) -> bool:
        return bool(claim.binary if self.multi_label is None else self.multi_label)

    def _loss_scale(self) -> tuple[tf.Tensor, bool]:
        """The factor on the loss, and whether an overflow would skip the step.

        It comes from the optimizer. The gradient from above holds it too, but mixed with true labels.
        """
        optimizer = self._optimizer()
        if step := _side_doors.running("train_step"):
            optimizer = optimizer or getattr(step["self"], "optimizer", None)
            _side_doors.check_optimizer(optimizer)
        half = any(layer.compute_dtype == "float16" for layer in self.head._flatten_layers())
        if half and optimizer is None:
            warnings.warn(
                "LabelDP does not know this loop's loss scale. Call guard.attach(optimizer) before training.",
                RuntimeWarning,
                stacklevel=2,
            )
        scale = tf.constant(1 / tf.distribute.get_strategy().num_replicas_in_sync)
        skips_steps = half or isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        return (scale if optimizer is None else optimizer.scale_loss(scale)), skips_steps

    def _changed_labels(self) -> bool:
        return self._uses_ids and _accountant.read(self.accountant.state)[_accountant.DRAWS] > 1
