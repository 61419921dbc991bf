"""A small split model whose partner writes down each gradient that it receives."""

import keras
import numpy as np
import tensorflow as tf

import tf_labelguard as lg

ROWS, WIDTH = 1024, 16


def click_data(rows=ROWS, seed=0, bias=-2.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 8)).astype(np.float32)
    return x, (rng.logistic(size=rows) < x[:, 0] + bias).astype(np.float32)[:, None]


@keras.saving.register_keras_serializable("tests")
class Wire(keras.layers.Layer):
    """Sits just below the guard. `received` is the latest gradient, for batches of `ROWS` rows."""

    def __init__(self, **kwargs):
        super().__init__(**{**kwargs, "autocast": False, "name": kwargs.get("name", "wire")})

    def build(self, shape):
        self.received = self.add_weight(
            shape=(ROWS, *shape[1:]),
            initializer="zeros",
            trainable=False,
            dtype="float32",
            aggregation="only_first_replica",
        )

    def compute_output_spec(self, x):
        return keras.KerasTensor(x.shape, x.dtype)

    def call(self, x):
        def backward(gradient):
            rows = tf.cast(gradient, tf.float32)
            self.received.assign(tf.concat([rows, tf.zeros_like(self.received)], 0)[:ROWS])
            return gradient

        return tf.custom_gradient(lambda x: (tf.identity(x), backward))(x)


def head(outputs=1, bias=-2.0):
    last = keras.layers.Dense(outputs, bias_initializer=keras.initializers.Constant(bias))
    return keras.Sequential([keras.layers.Dense(16, activation="tanh"), last])


def bce():
    return lg.with_labels(keras.losses.BinaryCrossentropy(from_logits=True))


def split_model(guard, *, wire=True, bias=-2.0, **compile_options):
    keras.utils.set_random_seed(0)
    inputs = keras.Input([8])
    cut = keras.layers.Dense(WIDTH, activation="tanh", name="partner")(inputs)
    cut = Wire()(cut) if wire else cut
    model = keras.Model(inputs, head(bias=bias)(guard(cut) if guard else cut))
    model.compile(**{"optimizer": "adam", "loss": bce(), **compile_options})
    return model


def fit(model, x, y, **options):
    return model.fit(x, y, **{"batch_size": ROWS, "shuffle": False, "verbose": 0, **options})


def received(model):
    return model.get_layer("wire").received.numpy()
