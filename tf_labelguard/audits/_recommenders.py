"""Small recommenders. Each maps a users-by-items matrix of 0 and 1 to scores of the same shape."""

from collections.abc import Callable

import numpy as np
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

_FACTORS = 32
Recommender = Callable[[np.ndarray, int], np.ndarray]


def item_based(used: np.ndarray, seed: int) -> np.ndarray:
    """The sum of cosine similarities to the user's items."""
    units = normalize(used, axis=0)
    return np.asarray(used @ units.T @ units)


def item_vectors(used: np.ndarray, seed: int) -> np.ndarray:
    _, sizes, directions = randomized_svd(used, min(_FACTORS, len(used) // 3), random_state=seed)
    return np.asarray(directions.T * np.sqrt(sizes))


def latent_factor(used: np.ndarray, seed: int) -> np.ndarray:
    directions = normalize(item_vectors(used, seed), axis=0)
    return np.asarray(used @ directions @ directions.T)


def neural(used: np.ndarray, seed: int) -> np.ndarray:
    """Neural collaborative filtering (He et al. 2017), with four sampled negatives for each interaction."""
    import keras

    keras.utils.set_random_seed(seed)
    rng, inputs = np.random.default_rng(seed), [keras.Input([], dtype="int64") for _ in used.shape]
    user, item = (keras.layers.Embedding(size, 32)(x) for size, x in zip(used.shape, inputs, strict=True))
    deep = keras.layers.Dense(16, "relu")(keras.ops.concatenate([user[:, 16:], item[:, 16:]], 1))
    logit = keras.layers.Dense(1)(keras.ops.concatenate([user[:, :16] * item[:, :16], deep], 1))
    model = keras.Model(inputs, logit)
    model.compile(keras.optimizers.Adam(0.01), keras.losses.BinaryCrossentropy(from_logits=True))
    users, items = rng.choice(np.argwhere(used), 200 * 2048).T
    items = np.where(rng.random(len(items)) < 0.2, items, rng.integers(used.shape[1], size=len(items)))
    model.fit([users, items], used[users, items], batch_size=2048, verbose=0, shuffle=False)
    return np.asarray(model.predict([*np.indices(used.shape).reshape(2, -1)], 2**16, 0)).reshape(used.shape)


def popular(used: np.ndarray, seed: int) -> np.ndarray:
    """The same for everyone. It still leaks a little, since only members count towards it."""
    return np.tile(used.sum(0), (len(used), 1))


RECOMMENDERS = {"item": item_based, "latent": latent_factor, "neural": neural, "popular": popular}
