"""The hybrid learning method, under `fit`."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks
from tf_labelguard._base._compat import replica_id_in_cluster
from tf_labelguard._base._saving import read_format, register, require_tensorflow, with_format
from tf_labelguard.migrations import _extractor
from tf_labelguard.ops._inputs import require
from tf_labelguard.tiprdc._release import Release

_PARTS = ("extractor", "adversary", "critic")
_NOISE_FORMAT = 2  # The noise follows from the seed, the record and the weights.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a `TIPRDC` extractor is trained. The default is a noisy bottleneck.

    Args:
        noise: If above 0, features are squashed by tanh and get Gaussian noise of this deviation, in
            training and in the release.
        information: How kept information is measured: by a critic that gives a "reconstruction" of the
            input, or by the "jensen-shannon" estimate.
        adversary_steps: The adversary's updates for each of the extractor's.
        pretrain_steps: At first the extractor helps the adversary, for this many steps.
        learning_rate: Of the three networks' optimizers.
        decay_steps: If given, the learning rates fall to 1% over this many steps.
    """

    noise: float = 0.3
    information: str = "reconstruction"
    adversary_steps: int = 3
    pretrain_steps: int = 0
    learning_rate: float = 4e-3
    decay_steps: int | None = None

    def __post_init__(self) -> None:
        _checks.number("noise", self.noise, zero=True)
        _checks.choice("information", self.information, ("reconstruction", "jensen-shannon"))
        _checks.count("adversary_steps", self.adversary_steps)
        _checks.count("pretrain_steps", self.pretrain_steps, least=0)
        _checks.number("learning_rate", self.learning_rate)
        _checks.count("decay_steps", 1 if self.decay_steps is None else self.decay_steps)

    @classmethod
    def for_tables(cls, *, decay_steps: int = 3000) -> "Recipe":
        """The noisy bottleneck as `train` uses it, tuned against `judge_release`."""
        return cls(noise=0.4, learning_rate=1e-2, decay_steps=decay_steps)

    @classmethod
    def paper(cls, *, pretrain_steps: int = 100) -> "Recipe":
        """The paper's Algorithm 1. It fools its own adversary, but hides little from a new one."""
        options = {"adversary_steps": 1, "pretrain_steps": pretrain_steps}
        return cls(noise=0, information="jensen-shannon", learning_rate=1e-3, **options)


def class_counts(classes: int | Sequence[int]) -> list[int]:
    counts = classes if isinstance(classes, Sequence) else [classes]
    return [_checks.count("classes", count, least=2) for count in counts]


@register
class TIPRDC(keras.Model):
    """Trains an extractor to maximise `budget * the adversary's loss + (1 - budget) * information kept`.

    Call `compile()` and then `fit(x, u)`, where `u` has a column of class numbers for each private
    attribute. The adversary trained here is no judge of the result: use `judge_release`.

    Args:
        extractor: Maps `x` to features `z`.
        adversary: Maps `z` to `sum(classes)` logits.
        critic: Maps `[z, u]` to a reconstruction of `x`, which for tokens is their bag of words. For the
            Jensen-Shannon estimate it maps `[x, z, u]` to one score. Its `u` is one-hot.
        classes: How many values each private attribute has.
        budget: The paper's lambda, from 0 (do not hide) to 1 (only hide).
        recipe: How it is trained. By default `Recipe()`, a noisy bottleneck.

    Example:
        x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
        recipe = lg.tiprdc.Recipe(adversary_steps=1)
        model = lg.tiprdc.TIPRDC(*lg.tiprdc.for_tables(4), classes=2, budget=0.6, recipe=recipe)
        model.compile()
        model.fit(x, x[:, 0] > 0, batch_size=64)
        features = model.release()({"x": x, "noise_seed": lg.tiprdc.new_seeds(64)})["features"]
    """

    def __init__(
        self,
        extractor: keras.Model,
        adversary: keras.Model,
        critic: keras.Model,
        *,
        classes: int | Sequence[int] = 2,
        budget: float = 0.6,
        recipe: Recipe | None = None,
        **kwargs: Any,
    ) -> None:
        require_tensorflow()
        super().__init__(**kwargs)
        _checks.not_keras_2(extractor=extractor, adversary=adversary, critic=critic)
        if _checks.number("budget", budget, zero=True) > 1:
            raise ValueError(f"budget must be from 0 to 1, but is {budget!r}.")
        self.extractor, self.adversary, self.critic = extractor, adversary, critic
        self.classes, self.budget, self.recipe = tuple(class_counts(classes)), budget, recipe or Recipe()
        if unbuilt := [name for name in _PARTS if not getattr(self, name).built]:
            raise ValueError(f"The {unbuilt[0]} is not built. Start it with keras.Input, or call it once.")
        self._means = [keras.metrics.Mean(name) for name in ("adversary_loss", "information")]
        # Built now, so that every kind of checkpoint can be loaded into a new model.
        self.extractor_optimizer = self._optimizer_for(extractor, 1)
        self.adversary_optimizer = self._optimizer_for(adversary, self.recipe.adversary_steps)
        self.critic_optimizer = self._optimizer_for(critic, 1)
        # Not a Keras weight, so that older weight files still fit.
        self._stored_noise_format = tf.Variable(
            0, False, dtype=tf.int64, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA
        )
        self.built = True
        self.supports_jit = False  # XLA would drop the check of the classes, and learn NaN from wrong ones.

    def _optimizer_for(self, part: keras.Model, updates: int) -> keras.optimizers.Optimizer:
        rate: Any = self.recipe.learning_rate
        if self.recipe.decay_steps:
            rate = keras.optimizers.schedules.CosineDecay(rate, self.recipe.decay_steps * updates, 0.01)
        optimizer = keras.optimizers.Adam(rate)
        optimizer.build(part.trainable_variables)
        return optimizer

    def compile(self, optimizer: Any = None, **kwargs: Any) -> None:
        if optimizer is not None or kwargs.get("loss") is not None:
            raise ValueError("TIPRDC has its own losses and optimizers. Set Recipe(learning_rate=) instead.")
        super().compile(optimizer=None, **kwargs)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(jit_compile=config.get("jit_compile", "auto"))

    def release(self, preprocessing: keras.layers.Layer | None = None) -> Release:
        """The extractor alone, with its noise, for `serving.export`."""
        _checks.not_keras_2(preprocessing=preprocessing)
        if not self.recipe.noise or self._noise_format() == _NOISE_FORMAT:
            return Release(self.extractor, self.recipe.noise, preprocessing)
        warnings.warn(_extractor.WARNING, stacklevel=2)
        return _extractor.SeedOnlyRelease(self.extractor, self.recipe.noise, preprocessing)

    def _noise_format(self) -> int:
        steps = int(self.extractor_optimizer.iterations.numpy())
        return _extractor.marked_format(int(self._stored_noise_format.numpy()), steps, _NOISE_FORMAT)

    def save_own_variables(self, store: Any) -> None:
        store["noise_format"] = np.int64(self._noise_format())

    def load_own_variables(self, store: Any) -> None:
        if (found := _extractor.noise_format(store)) > _NOISE_FORMAT:
            raise ValueError("This extractor's noise is of a newer tf_labelguard. Upgrade the package.")
        self._stored_noise_format.assign(found)

    def call(self, x: Any, training: Any = None) -> tf.Tensor:
        """Features with noise that is neither secret nor tied to the record. Share only `release`'s."""
        return self._noisy(self.clean_features(x, training))

    def clean_features(self, x: Any, training: bool | None = False) -> tf.Tensor:
        """The features before their noise. They hide little, so never share them."""
        z = tf.cast(self.extractor(x, training=training), tf.float32)
        return tf.tanh(z) if self.recipe.noise else z

    def _noisy(self, z: tf.Tensor, draw: int | None = None) -> tf.Tensor:
        """Training noise need not be secret. It follows from the step, so that a resumed run repeats."""
        if not self.recipe.noise:
            return z
        if draw is None:
            return z + tf.random.normal(tf.shape(z), 0, self.recipe.noise)
        step = tf.cast(self.extractor_optimizer.iterations.value, tf.int32)
        seed = [step, draw + 1000 * replica_id_in_cluster()]
        return z + tf.random.stateless_normal(tf.shape(z), seed, 0, self.recipe.noise)

    def _one_hot(self, data: Any) -> tuple[Any, tf.Tensor]:
        x, u, weights = keras.utils.unpack_x_y_sample_weight(data)
        columns = None if u is None else tf.TensorShape(u.shape[1:]).num_elements()
        if weights is not None or columns != len(self.classes):
            raise ValueError(f"Call fit(x, u), with {len(self.classes)} column(s) in u and no weights.")
        u = tf.reshape(tf.cast(u, tf.float32), [-1, len(self.classes)])
        is_class = tf.concat([u[:, at, None] == tf.range(float(n)) for at, n in enumerate(self.classes)], 1)
        one_hot = tf.cast(is_class, tf.float32)
        valid = tf.reduce_all(tf.reduce_sum(one_hot, 1) == len(self.classes))
        require(valid, "Private attributes must be class numbers from 0 to classes - 1. Convert them.")
        return tf.nest.map_structure(tf.convert_to_tensor, x), one_hot

    def _adversary_loss(self, z: tf.Tensor, u: tf.Tensor, training: bool) -> tf.Tensor:
        logits = tf.cast(self.adversary(z, training=training), tf.float32)
        if logits.shape[1:] != u.shape[1:]:
            raise ValueError(f"The adversary must give {u.shape[1]} logits, one for each class.")
        logs = tf.concat([tf.nn.log_softmax(part) for part in tf.split(logits, self.classes, 1)], 1)
        return -tf.reduce_mean(tf.reduce_sum(u * logs, 1))

    def _information(self, x: Any, z: tf.Tensor, u: tf.Tensor, training: bool) -> tf.Tensor:
        def critic(*inputs: Any) -> tf.Tensor:
            return tf.cast(self.critic(list(inputs), training=training), tf.float32)

        if self.recipe.information == "reconstruction":
            rebuilt = critic(z, u)
            if x.dtype.is_integer and rebuilt.shape[1:] != x.shape[1:]:  # Tokens: which words occur.
                x = tf.reduce_max(tf.one_hot(x, rebuilt.shape[1]), 1)
            x = tf.cast(x, tf.float32)
            spread = tf.reduce_mean(tf.math.reduce_variance(x, 0))
            return -tf.math.divide_no_nan(tf.reduce_mean(tf.square(rebuilt - x)), spread)
        others = tf.nest.map_structure(lambda part: tf.concat([part[1:], part[:1]], 0), x)
        return -tf.reduce_mean(tf.nn.softplus(-critic(x, z, u)) + tf.nn.softplus(critic(others, z, u)))

    def _update(self, name: str, tape: tf.GradientTape, loss: tf.Tensor) -> None:
        part, replicas = getattr(self, name), self.distribute_strategy.num_replicas_in_sync
        gradients = tape.gradient(loss, part.trainable_variables, tf.constant(1 / replicas))
        getattr(self, f"{name}_optimizer").apply(gradients, part.trainable_variables)

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        x, u = self._one_hot(data)
        self._stored_noise_format.assign(_NOISE_FORMAT)  # New weights must never meet the old noise.
        with tf.GradientTape() as tape:
            z = self.clean_features(x, True)
            with tape.stop_recording():
                for draw in range(self.recipe.adversary_steps):
                    with tf.GradientTape() as inner:
                        loss = sum(self.adversary.losses, self._adversary_loss(self._noisy(z, draw), u, True))
                    self._update("adversary", inner, loss)
                with tf.GradientTape() as inner:
                    loss = sum(self.critic.losses, -self._information(x, self._noisy(z, -1), u, True))
                self._update("critic", inner, loss)
            released = self._noisy(z, -2)
            hidden, kept = self._adversary_loss(released, u, True), self._information(x, released, u, True)
            pretraining = self.extractor_optimizer.iterations.value < self.recipe.pretrain_steps
            loss = tf.where(pretraining, hidden, -self.budget * hidden - (1 - self.budget) * kept)
            loss = sum(self.extractor.losses, loss)
        self._update("extractor", tape, loss)
        return self._logs(hidden, kept)

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        x, u = self._one_hot(data)
        z = self(x, training=False)
        return self._logs(self._adversary_loss(z, u, False), self._information(x, z, u, False))

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return list(self._means)

    def _logs(self, *values: tf.Tensor) -> dict[str, tf.Tensor]:
        return {mean.name: mean(value) for mean, value in zip(self._means, values, strict=True)}

    def get_config(self) -> dict[str, Any]:
        parts = {name: keras.saving.serialize_keras_object(getattr(self, name)) for name in _PARTS}
        own = {"classes": list(self.classes), "budget": self.budget, "recipe": asdict(self.recipe)}
        return with_format({"name": self.name, **parts, **own})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TIPRDC":
        parts = {name: keras.saving.deserialize_keras_object(config[name]) for name in _PARTS}
        return cls(**{**read_format(config), **parts, "recipe": Recipe(**config["recipe"])})
