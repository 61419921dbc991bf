"""Ready networks for tables, for images (the paper's Table 1) and for text (its Table 2)."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
from keras import KerasTensor, layers

from tf_labelguard.tiprdc._model import Recipe, class_counts


class Networks(NamedTuple):
    """The three networks that `TIPRDC` takes, in the order of its arguments."""

    extractor: keras.Model
    adversary: keras.Model
    critic: keras.Model


def _dense(x: KerasTensor, widths: Sequence[int], outputs: int) -> KerasTensor:
    for width in widths:
        x = layers.Dense(width, "relu")(x)
    return layers.Dense(outputs)(x)


def _joined(*parts: KerasTensor) -> KerasTensor:
    return layers.Concatenate()([layers.Flatten()(part) for part in parts])


def _ends(
    x: KerasTensor, features: KerasTensor, classes: int | Sequence[int]
) -> tuple[keras.Model, KerasTensor, KerasTensor]:
    """The extractor, and new inputs for `z` and `u`."""
    z, u = keras.Input(features.shape[1:]), keras.Input([sum(class_counts(classes))])
    return keras.Model(x, features, name="extractor"), z, u


def _reconstructs(recipe: Recipe | None) -> bool:
    return (recipe or Recipe()).information == "reconstruction"


def for_tables(
    width: int, classes: int | Sequence[int] = 2, *, recipe: Recipe | None = None, features: int = 16
) -> Networks:
    """Networks for dense rows of numbers.

    Args:
        width: How many numbers a row has.
        classes: How many values each private attribute has.
        recipe: The one that `TIPRDC` gets, since it decides the critic's form.
        features: How many numbers the extractor gives for a row.
    """
    x = keras.Input([width])
    extractor, z, u = _ends(x, _dense(x, [128], features), classes)
    if _reconstructs(recipe):
        critic = keras.Model([z, u], _dense(_joined(z, u), [128], width))
    else:
        critic = keras.Model([x, z, u], _dense(_joined(x, z, u), [128, 64], 1))
    return Networks(extractor, keras.Model(z, _dense(z, [64, 64], u.shape[1])), critic)


def _blocks(x: KerasTensor, plan: Sequence[tuple[int, int]], scale: float) -> KerasTensor:
    for repeats, channels in plan:
        filters = max(1, round(channels * scale))
        for _ in range(repeats):
            x = layers.Conv2D(filters, 3, padding="same", kernel_initializer="he_normal")(x)
            x = layers.ReLU()(x)
        x = layers.MaxPooling2D(padding="same")(x)
    return x


def image_decoder(z: KerasTensor, shape: Sequence[int], scale: float) -> KerasTensor:
    """The extractor in reverse."""
    if len(z.shape) == 2:
        grid = (-(-shape[0] // 4), -(-shape[1] // 4), max(1, round(128 * scale)))
        z = layers.Reshape(grid)(layers.Dense(grid[0] * grid[1] * grid[2], "relu")(z))
    for channels in (128, 64):
        z = layers.UpSampling2D()(z)
        for _ in range(2):
            z = layers.Conv2D(max(1, round(channels * scale)), 3, padding="same", activation="relu")(z)
    return layers.Conv2D(shape[2], 3, padding="same")(z)[:, : shape[0], : shape[1]]


def for_images(
    shape: Sequence[int],
    classes: int | Sequence[int] = 2,
    *,
    recipe: Recipe | None = None,
    scale: float = 1.0,
    features: int | None = 32,
) -> Networks:
    """For images of `shape` (height, width, channels), with values from 0 to 1.

    `scale` multiplies every layer's width. `features=None` releases the paper's feature map, in place of
    a vector of that size.
    """

    def summary(maps: KerasTensor) -> KerasTensor:
        return layers.Flatten()(_blocks(maps, [(3, 256), (3, 512), (3, 512)], scale))

    x = keras.Input(shape)
    wide, narrow = (max(1, round(width * scale)) for width in (4096, 512))
    maps = _blocks(x, [(2, 64), (2, 128)], scale)
    extractor, z, u = _ends(x, layers.Dense(features)(layers.Flatten()(maps)) if features else maps, classes)
    adversary = keras.Model(z, _dense(z if features else summary(z), [wide, wide], u.shape[1]))
    if _reconstructs(recipe):
        spread = layers.Reshape([1, 1, -1])(u) + 0 * z[..., :1] if len(z.shape) == 4 else u
        critic = keras.Model([z, u], image_decoder(layers.Concatenate()([z, spread]), shape, scale))
    else:
        low = _blocks(x, [(3, 64), (2, 128)], scale)
        high = _joined(low, z) if features else summary(layers.Concatenate()([low, z]))
        critic = keras.Model([x, z, u], _dense(_joined(layers.Dense(wide, "relu")(high), u), [narrow], 1))
    return Networks(extractor, adversary, critic)


def for_text(
    vocabulary_size: int,
    length: int,
    classes: int | Sequence[int] = 2,
    *,
    recipe: Recipe | None = None,
    scale: float = 1.0,
    features: int | None = 32,
) -> Networks:
    """For `length` token numbers a row. `features=None` releases the paper's sequence of states."""
    x, size = keras.Input([length], dtype="int32"), max(2, round(300 * scale))

    def read(tokens: KerasTensor) -> KerasTensor:
        return layers.LSTM(size, return_sequences=True)(layers.Embedding(vocabulary_size, size)(tokens))

    def summary(states: KerasTensor) -> KerasTensor:
        return layers.LSTM(size)(layers.LSTM(size, return_sequences=True)(states))

    def pooled(states: KerasTensor) -> KerasTensor:
        return layers.LayerNormalization()(layers.GlobalAveragePooling1D()(states))

    states = read(x)
    extractor, z, u = _ends(x, layers.Dense(features)(pooled(states)) if features else states, classes)
    adversary = keras.Model(z, _dense(z if features else summary(z), [size // 2], u.shape[1]))
    if _reconstructs(recipe):
        words = _dense(_joined(z if features else pooled(z), u), [size], vocabulary_size)
        return Networks(extractor, adversary, keras.Model([z, u], words))
    if features:
        both = _joined(layers.Dense(features)(pooled(read(x))) * z, z)
    else:
        both = summary(layers.Concatenate()([read(x), z]))
    return Networks(extractor, adversary, keras.Model([x, z, u], _dense(_joined(both, u), [size // 2], 1)))
