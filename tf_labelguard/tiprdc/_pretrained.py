"""Pretrained backbones, read from the files of a model hub: BERT for text, and DINOv2 for images.

Their weights are no Keras weights, so nothing can train them, and a release need not digest them.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_labelguard._base._errors import InputError
from tf_labelguard.tiprdc._images import decode
from tf_labelguard.tiprdc._word_pieces import WordPieces

DEFAULT_TEXT_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_IMAGE_BACKBONE = "facebook/dinov2-small"
_FILES = ["config.json", "model.safetensors", "vocab.txt", "tokenizer_config.json"]
_MOST_TOKENS, _PATCHES_A_SIDE = 128, 8
_PIXEL_MEANS, _PIXEL_DEVIATIONS = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # Of ImageNet.


class _Transformer(tf.Module):
    """The parts that both kinds are made of. Each finds its weights by their name in the file."""

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self._depth, self._width = config["num_hidden_layers"], config["hidden_size"]
        self._heads, self._epsilon = config["num_attention_heads"], config["layer_norm_eps"]
        self._weights = {name: tf.Variable(x, False, dtype=tf.float32) for name, x in weights.items()}

    def _dense(self, name: str, x: tf.Tensor) -> tf.Tensor:
        kernel, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        rows = tf.nn.bias_add(tf.matmul(tf.reshape(x, [-1, kernel.shape[1]]), kernel, transpose_b=True), bias)
        return tf.reshape(rows, [tf.shape(x)[0], -1, kernel.shape[0]])

    def _normalised(self, name: str, x: tf.Tensor) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        standard = (x - mean) * tf.math.rsqrt(variance + self._epsilon)
        return standard * self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"]

    def _attended(self, name: str, x: tf.Tensor, penalty: tf.Tensor | float = 0.0) -> tf.Tensor:
        """`penalty` is added to the score of each token that is looked at."""
        size = self._width // self._heads
        query, key, value = (
            tf.reshape(self._dense(f"{name}.{part}", x), [tf.shape(x)[0], -1, self._heads, size])
            for part in ("query", "key", "value")
        )
        shares = tf.nn.softmax(tf.einsum("rqhs,rkhs->rhqk", query * size**-0.5, key) + penalty)
        return tf.reshape(tf.einsum("rhqk,rkhs->rqhs", shares, value), [tf.shape(x)[0], -1, self._width])


class _Bert(_Transformer):
    """Maps texts to the mean of their tokens' last states."""

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, np.ndarray], folder: Path) -> None:
        super().__init__(config, weights)
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        self._tokens = WordPieces(
            (folder / "vocab.txt").read_text("utf-8").removesuffix("\n").split("\n"),
            lower_case=settings.get("do_lower_case", True),
            most_tokens=min(_MOST_TOKENS, config["max_position_embeddings"]),
        )

    def __call__(self, texts: tf.Tensor) -> tf.Tensor:
        tokens = self._tokens(texts)
        present = tf.cast(tokens >= 0, tf.float32)
        x = tf.gather(self._weights["embeddings.word_embeddings.weight"], tf.maximum(tokens, 0))
        x += self._weights["embeddings.position_embeddings.weight"][: tf.shape(tokens)[1]]
        x += self._weights["embeddings.token_type_embeddings.weight"][0]
        x = self._normalised("embeddings.LayerNorm", x)
        for layer in (f"encoder.layer.{index}" for index in range(self._depth)):
            attended = self._attended(f"{layer}.attention.self", x, 1e9 * (present[:, None, None] - 1))
            x += self._dense(f"{layer}.attention.output.dense", attended)
            x = self._normalised(f"{layer}.attention.output.LayerNorm", x)
            x += self._dense(
                f"{layer}.output.dense", tf.nn.gelu(self._dense(f"{layer}.intermediate.dense", x))
            )
            x = self._normalised(f"{layer}.output.LayerNorm", x)
        return tf.reduce_sum(x * present[..., None], 1) / tf.reduce_sum(present, 1, keepdims=True)


class _Dinov2(_Transformer):
    """Maps encoded images to the class token's last state, and beside it the mean of the patches'."""

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, np.ndarray], folder: Path) -> None:
        self._patch = config["patch_size"]
        side, (positions,) = config["image_size"] // self._patch, weights["embeddings.position_embeddings"]
        grid = tf.image.resize(positions[1:].reshape(side, side, -1), [_PATCHES_A_SIDE] * 2, "bicubic")
        changed = {
            "first": weights["embeddings.cls_token"] + positions[0],
            "patch_kernel": weights["embeddings.patch_embeddings.projection.weight"].transpose(2, 3, 1, 0),
            "patch_biases": grid + weights["embeddings.patch_embeddings.projection.bias"],
        }
        super().__init__(config, {**weights, **changed})

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        side = self._patch * _PATCHES_A_SIDE
        pixels = (decode(images, side, side) - _PIXEL_MEANS) / _PIXEL_DEVIATIONS
        patches = tf.nn.conv2d(pixels, self._weights["patch_kernel"], self._patch, "VALID")
        patches = tf.reshape(patches + self._weights["patch_biases"], [-1, _PATCHES_A_SIDE**2, self._width])
        x = tf.concat([tf.tile(self._weights["first"], [tf.size(images), 1, 1]), patches], 1)
        for layer in (f"encoder.layer.{index}" for index in range(self._depth)):
            scales = [self._weights[f"{layer}.layer_scale{half}.lambda1"] for half in (1, 2)]
            attended = self._attended(f"{layer}.attention.attention", self._normalised(f"{layer}.norm1", x))
            x += scales[0] * self._dense(f"{layer}.attention.output.dense", attended)
            hidden = tf.nn.gelu(self._dense(f"{layer}.mlp.fc1", self._normalised(f"{layer}.norm2", x)))
            x += scales[1] * self._dense(f"{layer}.mlp.fc2", hidden)
        x = self._normalised("layernorm", x)
        return tf.concat([x[:, 0], tf.reduce_mean(x[:, 1:], 1)], 1)


def load_backbone(name: str, *, reads_images: bool) -> tf.Module:
    """A function from strings to vectors. `name` is a folder, or else a model on the Hugging Face hub."""
    try:
        import huggingface_hub
        import safetensors.numpy
    except ImportError:
        raise InputError("A pretrained backbone needs, in the clone: pip install '.[pretrained]'") from None
    kind, network = ("dinov2", _Dinov2) if reads_images else ("bert", _Bert)
    try:
        folder = Path(name)
        if not folder.is_dir():
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # The hub's client has errors of its own, and its HTTP library's.
        raise InputError(
            f"The backbone {name!r} is no folder, and cannot be downloaded ({type(error).__name__}). Check "
            "the name and the network, or name a folder that holds the model's files."
        ) from error
    try:
        config = json.loads((folder / "config.json").read_bytes())
        if (config["model_type"], config["hidden_act"]) != (kind, "gelu") or config.get("use_swiglu_ffn"):
            raise ValueError("it is of another kind")
        stored = safetensors.numpy.load_file(folder / "model.safetensors")
        return network(config, {_usual_name(key, kind): x.astype("f") for key, x in stored.items()}, folder)
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        files = ", ".join(_FILES[:2] if reads_images else _FILES)
        raise InputError(
            f"Cannot use the backbone {name!r}: {error}. Name a {kind} model that has {files}, or give a "
            "Keras model."
        ) from error


def _usual_name(name: str, kind: str) -> str:
    """A file with a task's head has a prefix, and BERT's first files name two weights by their letters."""
    return name.removeprefix(f"{kind}.").replace(".gamma", ".weight").replace(".beta", ".bias")
