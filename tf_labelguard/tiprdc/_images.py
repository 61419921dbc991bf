"""From image files to the encoded bytes that an export takes, and from those to pixels."""

import io
from pathlib import Path

import tensorflow as tf
from PIL import Image

from tf_labelguard._base._errors import InputError
from tf_labelguard.serving._protocol import OWN_MESSAGE

_SERVED_FORMATS = ("JPEG", "MPO", "PNG", "GIF")  # MPO is a JPEG with a preview. Not every BMP decodes.
_NOT_ENCODED = OWN_MESSAGE + "Send the bytes of an image, and not its path. Over REST they go under b64."
_HEADER_BYTES = 2**16
# The start of EXIF's orientation entry, in either byte order. The next byte is its value.
_ORIENTATION_ENTRIES = (b"\x01\x12\x00\x03\x00\x00\x00\x01\x00", b"\x12\x01\x03\x00\x01\x00\x00\x00")
# For each orientation from 1 to 8: whether to transpose, then flip top to bottom, then left to right.
_TURNS = ((0, 0, 0), (0, 0, 1), (0, 1, 1), (0, 1, 0), (1, 0, 0), (1, 0, 1), (1, 1, 1), (1, 1, 0))


def paths(names: list[str], folder: Path) -> list[Path]:
    """Each row's file. A missing one is named now, before any image is embedded."""
    if "" in names:
        raise InputError(f"Row {names.index('') + 1:,} names no image. Fill it in, or remove that row.")
    found = [folder / name for name in names]
    if missing := [path for path in found if not path.is_file()]:
        raise _unreadable(missing[0], f"there is no such file ({len(missing):,} in all are missing)")
    return found


def read_image(path: Path) -> bytes:
    """The file as a request would hold it. A format that TensorFlow cannot decode becomes PNG."""
    try:
        with Image.open(path) as image:
            if image.format in _SERVED_FORMATS:
                return path.read_bytes()
            converted = io.BytesIO()
            (image if image.mode == "I;16" else image.convert("RGB")).save(converted, "PNG")
            return converted.getvalue()
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise _unreadable(path, getattr(error, "strerror", None)) from error


def require_decodable(path: Path) -> None:
    try:
        decode(tf.constant([read_image(path)]), 1, 1)
    except tf.errors.InvalidArgumentError:
        raise _unreadable(path) from None


def _unreadable(path: Path, cause: str | None = None) -> InputError:
    cause = cause or "it is damaged, too large or no image"
    return InputError(f"Cannot read the image {str(path)!r}: {cause}. Mend it, or remove its row.")


def decode(images: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Upright RGB images of that size, with values from 0 to 255."""

    def pixels(encoded: tf.Tensor) -> tf.Tensor:
        image = _upright(tf.io.decode_image(encoded, 3, expand_animations=False), encoded)
        return tf.image.resize(image, [height, width], antialias=True)

    is_text = tf.strings.regex_full_match(images, r"\PC*")
    with tf.control_dependencies([tf.Assert(~tf.reduce_any(is_text), [_NOT_ENCODED])]):
        return tf.map_fn(pixels, tf.identity(images), fn_output_signature=tf.TensorSpec([height, width, 3]))


def _upright(image: tf.Tensor, encoded: tf.Tensor) -> tf.Tensor:
    """Cameras store a portrait on its side, and note how to turn it."""
    header, orientation = tf.strings.substr(encoded, 0, _HEADER_BYTES), tf.constant(0)
    for entry in _ORIENTATION_ENTRIES:
        parts = tf.raw_ops.StringSplitV2(input=[header + entry], sep=entry, maxsplit=1).values
        value = tf.cast(tf.io.decode_raw(parts[1], tf.uint8, fixed_length=1)[0], tf.int32)
        orientation = tf.where((value <= len(_TURNS)) & (parts[1] != ""), value, orientation)
    turns = tf.gather(_TURNS, tf.maximum(orientation, 1) - 1) == 1
    image = tf.cond(turns[0], lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
    return tf.reverse(image, tf.boolean_mask([0, 1], turns[1:]))
