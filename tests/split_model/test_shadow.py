"""The shadow is the head's own function, and no label enters its start."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops
from keras.initializers import Constant

import tf_labelguard as lg

ROWS, ADS = 512, 8
AD = np.arange(ROWS) % ADS
RATES = np.linspace(0.05, 0.6, ADS)
FEATURES = {"ad": AD, "id": np.arange(ROWS)}


class Weighted(layers.Layer):
    """`function(x, weight)`, with one weight that starts at `value`."""

    def __init__(self, function, value, learns=True, **kwargs):
        super().__init__(**kwargs)
        self.function, self.value, self.learns = function, value, learns

    def build(self, shape):
        self.weight = self.add_weight(np.shape(self.value), Constant(self.value), trainable=self.learns)

    def call(self, x):
        return self.function(x, self.weight)

    def get_config(self):
        return {"function": self.function, "value": self.value, "learns": self.learns, "name": self.name}


class RunningMean(layers.Layer):
    def build(self, shape):
        self.mean = self.add_weight(shape[1:], "ones", trainable=False)

    def call(self, x, training=False):
        if training:
            self.mean.assign(0.9 * self.mean + 0.1 * ops.mean(x * x, 0))
        return x / self.mean


def model_of(head):
    ad = keras.Input([], dtype="int64", name="ad")
    return keras.Model(ad, head(layers.Embedding(ADS, 4, name="cut")(ad)))


@pytest.fixture
def protect(key):
    return functools.partial(lg.protect, cut="cut", ids="id", key_file=key)


def own_log_loss(labels, chances):
    return ops.binary_crossentropy(ops.reshape(labels, (-1, 1)), chances)[:, 0]


def own_logit_loss(labels, logits):
    return ops.binary_crossentropy(ops.reshape(labels, (-1, 1)), logits, from_logits=True)[:, 0]


BLOCKS = [
    lambda x: layers.Dense(4, "tanh", bias_initializer=Constant(0.3))(x),
    lambda x: layers.PReLU(Constant(0.25))(x),
    lambda x: layers.LayerNormalization()(x),
    lambda x: layers.BatchNormalization(momentum=0.5)(x),
    lambda x: Weighted(ops.divide, 0.7)(x),
    lambda x: Weighted(ops.divide, 0.5, learns=False)(x),
    lambda x: Weighted(ops.multiply, [0.5, 1.5, -1.0, 2.0], learns=False)(x),
    lambda x: Weighted(ops.matmul, np.tri(4).tolist(), learns=False)(x),
    lambda x: Weighted(lambda x, w: x * ops.exp(w), -0.4)(x),
    lambda x: x + layers.Dense(4, kernel_initializer=Constant(0.1), trainable=False)(x),
]
# How an output ends, and whether it is a logit.
ENDINGS = [
    (lambda x: layers.Dense(1, bias_initializer=Constant(-1.0))(x), True),
    (lambda x: Weighted(ops.divide, 2.0, learns=False)(layers.Dense(1)(x)), True),
    (lambda x: layers.Dense(1, "sigmoid")(x), False),
    (lambda x: layers.Reshape([1])(layers.Dense(1, "sigmoid")(x)), False),
    (lambda x: layers.Dense(1, "sigmoid")(x) * layers.Dense(1, "sigmoid")(x), False),
    (lambda x: layers.Average()([layers.Dense(1, "sigmoid")(x) for _ in range(2)]), False),
]
LOSSES = {
    True: [losses.BinaryCrossentropy(from_logits=True), own_logit_loss],
    False: ["binary_crossentropy", losses.BinaryCrossentropy(), losses.binary_crossentropy, own_log_loss],
}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 12))])
def test_with_next_to_no_noise_a_random_heads_shadow_trains_as_it_does(seed, protect):
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    endings = [ENDINGS[index] for index in rng.integers(len(ENDINGS), size=1 + seed % 2)]
    loss = [LOSSES[is_logit][rng.integers(len(LOSSES[is_logit]))] for _, is_logit in endings]
    blocks = rng.integers(len(BLOCKS), size=3)

    def head(x):
        for index in blocks:
            x = BLOCKS[index](x)
        return [end(x) for end, _ in endings]

    model = protect(model_of(head), guard="label-dp:60")
    try:
        model.compile(keras.optimizers.Adam(0.02), loss)
    except ValueError as error:
        assert "from_logits" in str(error) and {own_log_loss, own_logit_loss} & {*loss}
        is_logit = [is_logit for _, is_logit in endings]
        model = protect(model_of(head), guard="label-dp:60", from_logits=is_logit)
        model.compile(keras.optimizers.Adam(0.02), loss)
    shareable = model.shareable()
    for layer in model.head.layers:  # The same start for what is learnt. What is fixed must be alike already.
        if layer.trainable_weights:
            layer.set_weights(model.guard.shareable_head.get_layer(layer.name).get_weights())
    labels = [rng.random((ROWS, 1)) < RATES[AD, None] for _ in endings]
    model.fit(tf.data.Dataset.from_tensors((FEATURES, tuple(labels))).repeat(150), shuffle=False, verbose=0)

    ads = {"ad": np.arange(ADS)}
    outputs = (keras.tree.flatten(each(ads)) for each in (model, shareable))
    for served, shared, y, (_, is_logit) in zip(*outputs, labels, endings, strict=True):
        served, shared = (np.ravel(ops.sigmoid(x) if is_logit else x) for x in (served, shared))
        np.testing.assert_allclose(shared, served, atol=0.005)
        np.testing.assert_allclose(shared, y.reshape(-1, ADS).mean(0), atol=0.04)


def assigned_bias(x, rate):
    last = layers.Dense(1)
    logit = last(x)
    last.bias.assign([rate])
    return logit


@pytest.mark.parametrize(
    "head",
    [
        lambda x, rate: layers.Dense(1, bias_initializer=Constant(rate))(x),
        lambda x, rate: layers.Dense(1, bias_initializer=Constant(rate), trainable=False)(x),
        lambda x, rate: layers.Dense(1, kernel_initializer=Constant(np.full((4, 1), rate)))(x),
        lambda x, rate: Weighted(ops.add, rate)(layers.Dense(1)(x)),
        lambda x, rate: Weighted(ops.subtract, [[rate]], learns=False)(layers.Dense(1)(x)),
        lambda x, rate: Weighted(lambda x, w: ops.sigmoid(x + 2 * w), [rate])(layers.Dense(1)(x)),
        assigned_bias,
    ],
)
def test_the_rate_of_the_labels_is_not_in_the_shadows_start(head, protect):
    def start(rate):
        keras.utils.set_random_seed(0)
        return protect(model_of(lambda x: head(x, rate))).guard.shareable_head.get_weights()

    np.testing.assert_equal(start(0.02), start(0.3))


def test_an_offset_that_cannot_be_zero_is_refused(protect):
    log_odds = Weighted(lambda x, rate: x + ops.log(rate / (1 - rate)), 0.02)
    with pytest.raises(ValueError, match="rate of true labels"):
        protect(model_of(lambda x: log_odds(layers.Dense(1)(x))))


def test_running_statistics_begin_anew(protect):
    running = RunningMean(name="running")
    plain = model_of(lambda x: layers.Dense(1)(running(x)))
    running.mean.assign([2, 3, 4, 5])
    assert (protect(plain).guard.shareable_head.get_layer("running").mean.numpy() == 1).all()


def test_a_fixed_weight_that_was_assigned_is_asked_about_and_the_cure_works(protect):
    def build():
        scale = Weighted(ops.multiply, 1.0, learns=False)
        model = model_of(lambda x: layers.Dense(1, bias_initializer=Constant(-3.0))(scale(x)))
        scale.weight.assign(3.0)
        return model

    with pytest.raises(ValueError, match=r"may hold what true labels taught.*shadow=build\(\)"):
        protect(build())
    model = protect(build(), shadow=build())
    scale, _, bias = sorted(model.guard.shareable_head.get_weights(), key=lambda weight: -weight.ndim % 3)
    assert (scale, bias) == (3, 0)
    model.compile("adam", losses.BinaryCrossentropy(from_logits=True))
    assert np.isfinite(model.train_on_batch(FEATURES, AD < 2))


@pytest.mark.parametrize("options", [{}, {"guard": "pooled", "groups": "ad"}], ids=["label-dp", "pooled"])
def test_a_linear_output_is_not_read_as_a_probability(options, protect):
    with pytest.raises(ValueError, match="outside 0 to 1"):
        protect(model_of(layers.Dense(1)), **options).compile("adam", "binary_crossentropy")


def test_several_sigmoids_under_a_loss_of_the_users_are_not_read_as_classes(protect):
    plain = model_of(layers.Dense(3, "sigmoid"))
    with pytest.raises(ValueError, match="multi_label=True"):
        protect(plain).compile("adam", "mse")
    protect(plain, multi_label=True).compile("adam", "mse")
