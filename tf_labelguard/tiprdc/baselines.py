"""The paper's four baselines and its reconstruction decoder. They are for comparison, not for release.

Each baseline maps all rows `x` to what would be shared, and learns only from the rows in `train`.
"""

import math

import keras
import numpy as np
from sklearn.decomposition import PCA

from tf_labelguard.tiprdc._architectures import image_decoder

__all__ = ["dp", "encoder", "hybrid", "noisy", "reconstruction_error"]


def noisy(x: np.ndarray, *, deviation: float = 40 / 255, seed: int = 0) -> np.ndarray:
    """Gaussian noise on the raw values. The default is the paper's, for values from 0 to 1."""
    return x + np.random.default_rng(seed).normal(0, deviation, x.shape).astype(np.float32)


def dp(x: np.ndarray, train: np.ndarray, *, epsilon: float = 0.9, seed: int = 0) -> np.ndarray:
    """Laplace noise on the raw values, with `epsilon` for each value over its range in `train`."""
    low, high = x[train].min(0), x[train].max(0)
    noise = np.random.default_rng(seed).laplace(size=x.shape) * (high - low) / epsilon
    return np.asarray(np.clip(x, low, high) + noise, np.float32)


def _decoder(z: keras.KerasTensor, shape: tuple[int, ...]) -> keras.KerasTensor:
    if len(shape) == 3:
        return image_decoder(z, shape, 0.125)
    hidden = keras.layers.Dense(128, "relu")(keras.layers.Flatten()(z))
    return keras.layers.Reshape(shape)(keras.layers.Dense(math.prod(shape))(hidden))


def _fit(model: keras.Model, inputs: np.ndarray, targets: np.ndarray, epochs: int) -> None:
    model.compile("adam", "mse")
    model.fit(inputs, targets, batch_size=64, epochs=epochs, verbose=0)


def encoder(x: np.ndarray, train: np.ndarray, *, features: int = 32, epochs: int = 20) -> np.ndarray:
    """An autoencoder's code, with no regard for privacy."""
    inputs = keras.Input(x.shape[1:])
    code = keras.layers.Dense(features)(keras.layers.Dense(128, "relu")(keras.layers.Flatten()(inputs)))
    _fit(keras.Model(inputs, _decoder(code, x.shape[1:])), x[train], x[train], epochs)
    return np.asarray(keras.Model(inputs, code).predict(x, batch_size=1024, verbose=0))


def hybrid(
    codes: np.ndarray, train: np.ndarray, *, components: int = 8, epsilon: float = 0.9, seed: int = 0
) -> np.ndarray:
    """`encoder`'s codes, cut to their principal components, with Laplace noise."""
    leading = PCA(components, random_state=seed).fit(codes[train]).transform(codes)
    return dp(leading, train, epsilon=epsilon, seed=seed)


def reconstruction_error(
    z: np.ndarray, x: np.ndarray, train: np.ndarray, test: np.ndarray, *, epochs: int = 20
) -> float:
    """How well a fresh decoder rebuilds `x` from `z`: its squared error on `test` over `x`'s variance."""
    inputs = keras.Input(z.shape[1:])
    decoder = keras.Model(inputs, _decoder(inputs, x.shape[1:]))
    _fit(decoder, z[train], x[train], epochs)
    return float(decoder.evaluate(z[test], x[test], batch_size=1024, verbose=0) / x[test].var(0).mean())
