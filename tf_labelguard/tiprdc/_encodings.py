"""How each kind of record becomes an extractor's input: a table's row, a text, an image or an embedding."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf
from rich.console import Console
from rich.progress import track
from sklearn.decomposition import PCA

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard.serving._protocol import Arrays
from tf_labelguard.serving._table_inputs import TableInputs
from tf_labelguard.tabular import Column, Encoder, Table, raw_columns
from tf_labelguard.tiprdc import _images, _pretrained
from tf_labelguard.tiprdc._architectures import Networks, for_images, for_tables, for_text

_MOST_LEVELS = 100  # Of one categorical column; rarer values count as unseen.
_BATCH_ROWS = 32  # Through a backbone at once, in training and in an export.
_COMPONENTS = 64
_USUAL_SIDE = 224  # For a Keras backbone that takes images of any size.
# The paper's networks, at sizes that a CPU can train.
_PAPER_SIDE, _PAPER_WORDS, _PAPER_LENGTH, _PAPER_SCALE = 32, 1000, 32, 1 / 16
_IMAGE_NAME = re.compile(r".*\.(jpe?g|png|gif|bmp|webp|tiff?|p[bgp]m)", re.IGNORECASE)
Cells = Sequence[str | Path]  # Texts, or the paths of images.
Backbone: TypeAlias = str | os.PathLike[str] | keras.Model | None
_Embed = Callable[[tf.Tensor], tf.Tensor]


@dataclass(frozen=True)
class Plan:
    """How candidates are trained, and one is chosen. The defaults suit a table."""

    recipe: str = "bottleneck"
    features: int | None = 16  # None keeps the paper's map or sequence.
    steps: int = 3000
    batch_size: int = 512
    budgets: Sequence[float] = (0.0, 0.3, 0.6, 0.9)
    usual_budget: float = 0.6  # The nearest is exported, unless `max_leak` chooses one.
    max_leak: float | None = None
    seed: int = 0


_FOR_EMBEDDINGS = Plan(steps=1500, batch_size=128, budgets=(0.0, 0.2, 0.45, 0.8), usual_budget=0.45)
_FOR_THE_PAPER = Plan(features=None, steps=400, batch_size=64)


@dataclass(frozen=True)
class Encoding:
    """A sample of records, encoded once. An export holds `layer`, and so takes them as `records` are."""

    layer: keras.layers.Layer
    records: Arrays  # All the rows of a table, and a few of any other input.
    x: np.ndarray  # What `layer` gives for each record.
    unprotected: np.ndarray  # What a receiver would get with no extractor.
    networks: Callable[..., Networks]  # From `classes`, `recipe` and `features`.
    plan: Plan  # The defaults that suit this kind of input.
    backbone: str | None = None
    column_of_feature: Sequence[str] = ()  # For each column of a table's `x`.


def encode_table(table: Table, names: Sequence[str], train: np.ndarray) -> Encoding:
    for name in names:
        _require_no_free_text(name, table.columns[name])
    encoder = Encoder.fit(table, names, train, most_levels=_MOST_LEVELS)
    layer, raw = TableInputs(encoder, dense=True), raw_columns(table, names, np.arange(table.rows))
    x = layer({name: tf.constant(values) for name, values in raw.items()}).numpy()
    widths = {name: 1 + scaler.flags_missing for name, scaler in encoder.scalers.items()}
    widths |= {name: vocabulary.size for name, vocabulary in encoder.vocabularies.items()}
    columns = [name for name, width in widths.items() for _ in range(width)]
    return Encoding(layer, raw, x, x, partial(for_tables, x.shape[1]), Plan(), column_of_feature=columns)


def _require_no_free_text(name: str, column: Column) -> None:
    """As categories, such values would nearly all count as unseen, and hide what the raw column tells."""
    used = np.unique(column.values[~column.missing])
    if column.kind != "categorical" or len(used) <= max(100, np.sum(~column.missing) // 2):
        return
    values = [column.levels[code] for code in used[:1000]]
    if all(map(_IMAGE_NAME.fullmatch, values)):
        raise InputError(f"The column {name!r} holds the paths of images. Name it in `image`, or drop it.")
    if np.mean([len(value.split()) >= 3 or len(value.encode()) > 64 for value in values]) > 0.5:
        raise InputError(
            f"The column {name!r} holds free text, which would be taken for categories. Name it in "
            "`text`, or drop it."
        )


class _OneColumn(keras.layers.Layer):
    """Embeds the one input in batches, so that memory does not follow the size of a request."""

    def __init__(self, embed: _Embed, source: object = None, output_type: tf.DType = tf.float32) -> None:
        super().__init__(dtype="float32", autocast=False, name="column")
        self._embed, self.source = embed, source  # An export looks in `source` for weights and tables.
        self._output_type = output_type
        self.projection: keras.layers.Layer | None = None
        self.built, self.supports_jit = True, False  # XLA has no text.

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Mapping[str, tf.Tensor] | tf.Tensor) -> tf.Tensor:
        (values,) = keras.tree.flatten(inputs)
        batches, shapes = (tf.shape(values)[0] + _BATCH_ROWS - 1) // _BATCH_ROWS, []

        def add_batch(index: tf.Tensor, parts: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            part = self._embed(values[index * _BATCH_ROWS :][:_BATCH_ROWS])
            shapes.append(part.shape[1:])
            return index + 1, parts.write(index, part)

        start = tf.constant(0), tf.TensorArray(self._output_type, batches, infer_shape=False)
        _, parts = tf.while_loop(lambda index, _: index < batches, add_batch, start, parallel_iterations=1)
        x = tf.ensure_shape(parts.concat(), [None, *shapes[0]])
        return x if self.projection is None else self.projection(x)


def encode_embeddings(name: str, vectors: np.ndarray, train: np.ndarray) -> Encoding:
    if vectors.ndim != 2 or vectors.dtype.kind not in "fiu":
        raise InputError(f"The embeddings {name!r} must be a matrix of numbers, with a row for each record.")
    vectors = vectors.astype(np.float32)
    return _projected(_OneColumn(lambda x: tf.cast(x, tf.float32)), {name: vectors[:8]}, vectors, train)


def encode_by_backbone(
    name: str, cells: Cells, train: np.ndarray, backbone: Backbone, verbose: bool
) -> Encoding:
    are_images = isinstance(cells[0], Path)
    _checks.not_keras_2(backbone=backbone)
    if str(backbone).endswith(".keras"):
        try:
            backbone = keras.saving.load_model(backbone, compile=False)
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"Cannot open the backbone {backbone}. Use Keras's own layers.") from error
    if isinstance(backbone, keras.Model):
        title, layer = backbone.name, _OneColumn(partial(_through, backbone, are_images), backbone)
    else:
        default = _pretrained.DEFAULT_IMAGE_BACKBONE if are_images else _pretrained.DEFAULT_TEXT_BACKBONE
        title = os.fspath(backbone or default)
        network = _pretrained.load_backbone(title, reads_images=are_images)
        layer = _OneColumn(network, network)
    encoding = _projected(layer, {name: _strings(cells[:8])}, _embed_all(layer, cells, verbose), train)
    return replace(encoding, backbone=title)


def encode_for_the_paper(name: str, cells: Cells, train: np.ndarray, verbose: bool) -> Encoding:
    """Its networks read pixels or words, with no backbone."""
    if isinstance(cells[0], Path):
        layer = _OneColumn(lambda images: _images.decode(images, _PAPER_SIDE, _PAPER_SIDE) / 255)
        x = unprotected = _embed_all(layer, cells, verbose)
        networks = partial(for_images, x.shape[1:], scale=_PAPER_SCALE)
    else:
        tokens = keras.layers.TextVectorization(_PAPER_WORDS, output_sequence_length=_PAPER_LENGTH)
        tokens.adapt(tf.data.Dataset.from_tensor_slices([cells[row] for row in train]).batch(1024))
        layer = _OneColumn(lambda x: tf.ensure_shape(tokens(x), [None, _PAPER_LENGTH]), tokens, tf.int64)
        x, unprotected = _embed_all(layer, cells, verbose), np.zeros((len(cells), _PAPER_WORDS), np.float32)
        np.put_along_axis(unprotected, x, 1, 1)  # Each text's bag of words.
        networks = partial(for_text, _PAPER_WORDS, _PAPER_LENGTH, scale=_PAPER_SCALE)
    return Encoding(layer, {name: _strings(cells[:8])}, x, unprotected, networks, _FOR_THE_PAPER)


def _through(backbone: keras.Model, are_images: bool, strings: tf.Tensor) -> tf.Tensor:
    """A user's model gets strings if it declares them, or else pixels. A map or a sequence is averaged."""
    (declared,) = getattr(backbone, "inputs", None) or [keras.KerasTensor((None, None, None, 3))]
    x = strings
    if are_images and declared.dtype != "string":
        height, width, channels = declared.shape[1:]
        x = _images.decode(strings, height or _USUAL_SIDE, width or _USUAL_SIDE)
        x = tf.image.rgb_to_grayscale(x) if channels == 1 else x
    features = backbone(x, training=False)
    if keras.tree.is_nested(features):
        raise InputError("`backbone` has several outputs. Give a model with the one that holds its features.")
    return tf.reduce_mean(tf.cast(features, tf.float32), list(range(1, len(features.shape) - 1)))


def _strings(cells: Cells) -> np.ndarray:
    return np.array([_images.read_image(cell) if isinstance(cell, Path) else cell for cell in cells], object)


def _embed_all(layer: _OneColumn, cells: Cells, verbose: bool) -> np.ndarray:
    embed = tf.function(layer, input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    order = np.argsort([len(str(cell)) for cell in cells], kind="stable")  # Like lengths need no padding.
    starts, parts = range(0, len(cells), _BATCH_ROWS), []
    for start in track(starts, "Embedding", console=Console(stderr=True), disable=not verbose):
        batch = [cells[row] for row in order[start : start + _BATCH_ROWS]]
        try:
            parts.append(embed(_strings(batch)).numpy())
        except tf.errors.InvalidArgumentError:
            for path in (cell for cell in batch if isinstance(cell, Path)):
                _images.require_decodable(path)
            raise
    return np.concatenate(parts)[np.argsort(order)]


def _projected(layer: _OneColumn, records: Arrays, vectors: np.ndarray, train: np.ndarray) -> Encoding:
    """Keeps the leading principal components, unwhitened so that faint ones do not crowd out the rest."""
    if not np.isfinite(vectors).all():
        raise InputError("The embeddings hold NaN or infinity. Check the backbone, or remove those rows.")
    known = vectors[train].astype(np.float64)
    if not (deviations := known.std(0)).any():
        raise InputError("Every record has the same embedding. Check the column and the backbone.")
    scales = deviations + 0.1 * deviations.mean()  # A backbone may have units that never vary.
    pca = PCA(min(_COMPONENTS, *known.shape), svd_solver="full").fit(known / scales)
    kernel = pca.components_.T / scales[:, None] / np.sqrt(pca.explained_variance_.mean())
    layer.projection = keras.layers.Dense(kernel.shape[1], trainable=False, dtype="float32")
    layer.projection.build(known.shape)
    layer.projection.set_weights([kernel, -known.mean(0) @ kernel])
    x = np.asarray(layer.projection(vectors))
    return Encoding(layer, records, x, vectors, partial(for_tables, x.shape[1]), _FOR_EMBEDDINGS)
