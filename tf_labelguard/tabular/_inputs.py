"""Feeds columns to a user's model: each input gets the column of its name, in its own type and shape."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular._spellings import WHOLE_NUMBER
from tf_labelguard.tabular._table import Table, in_seconds, is_list, is_text


class InputSpec(NamedTuple):
    """A model input's type by its Keras name, such as "int64", and its shape without the batch."""

    dtype: str
    shape: tuple[int | None, ...] = ()


def model_inputs(
    table: Table, inputs: Mapping[str, InputSpec], rows: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """These rows (or all) for a model, or `InputError` if a value does not fit its input.

    Lists are padded on the right with 0 or "", to the input's length, or to the longest if that is None.
    A missing value is "" for a string and NaN for a float, and is refused for an integer.
    """
    table.require([name for name in inputs if name not in table.lists], "`model`")
    table = table if rows is None else table.take(rows)
    arrays = {name: column.array for name, column in table.columns.items()} | table.lists
    return {name: _feed(name, arrays[name], spec) for name, spec in inputs.items()}


def _feed(name: str, items: pa.Array, spec: InputSpec) -> np.ndarray:
    lengths = []  # Of the lists at each depth.
    while is_list(items.type):
        lengths.append(pc.list_value_length(items).fill_null(0).to_numpy())
        items = items.flatten()
    widths, ones = spec.shape[: len(lengths)], spec.shape[len(lengths) :]
    if len(widths) < len(lengths) or any(size not in (1, None) for size in ones):
        holds = "lists of " * len(lengths) + ("values" if lengths else "one value a row")
        raise InputError(
            f"The column {name!r} holds {holds}, but the model's input has the shape {spec.shape}. "
            "Give a list column an input of shape (None,) or (LENGTH,), and any other () or (1,)."
        )
    values = _typed(name, items, spec.dtype)
    for sizes, width in reversed(list(zip(lengths, widths, strict=True))):
        values = _padded(name, values, sizes, width)
    return values.reshape(*values.shape, *[1] * len(ones))


def _padded(name: str, values: np.ndarray, lengths: np.ndarray, width: int | None) -> np.ndarray:
    longest = int(lengths.max(initial=1))
    if width is not None and longest > width:
        raise InputError(
            f"The column {name!r} holds a list of {longest:,} values, and the model's input takes {width:,}. "
            "Cut the lists, or give the input a greater length, or None."
        )
    blank = "" if values.dtype == object else 0
    padded = np.full((len(lengths), width or longest, *values.shape[1:]), blank, values.dtype)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = values
    return padded


def _typed(name: str, items: pa.Array, dtype: str) -> np.ndarray:
    if pa.types.is_dictionary(items.type):
        items = items.dictionary_decode()
    if pa.types.is_floating(items.type):
        items = pc.if_else(pc.is_finite(items), items, None)
    if dtype == "string":
        return _texts(name, items)
    is_float = "float" in dtype
    if items.null_count and not is_float:
        raise InputError(
            f"The column {name!r} has missing values, which the model's {dtype} input cannot hold. "
            "Fill them in, or make it a float or string input."
        )
    target = np.dtype("float32" if dtype == "bfloat16" else dtype)
    try:
        if pa.types.is_temporal(items.type):
            items = in_seconds(items)
        if is_text(items.type):
            items = _parsed(items, pa.float64() if is_float else pa.from_numpy_dtype(target))
        if not is_float:
            return items.cast(pa.from_numpy_dtype(target)).to_numpy(zero_copy_only=False)
        with np.errstate(over="raise"):
            return items.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False).astype(target)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, FloatingPointError):
        raise InputError(
            f"The column {name!r} holds values that the model's {dtype} input cannot: text, fractions, or "
            "numbers out of its range. Give the input a type that fits, such as int64, float32 or string."
        ) from None


def _parsed(texts: pa.Array, target: pa.DataType) -> pa.Array:
    try:
        return texts.cast(target)
    except pa.ArrowInvalid:
        plain = pc.replace_substring_regex(pc.utf8_trim_whitespace(texts), WHOLE_NUMBER, r"\1")
        for word, digit in (("true|yes", "1"), ("false|no", "0")):
            plain = pc.replace_substring_regex(plain, f"(?i)^({word})$", digit)
        return plain.cast(target)


def _texts(name: str, items: pa.Array) -> np.ndarray:
    try:
        if pa.types.is_floating(items.type):  # Arrow would write a long whole number with an exponent.
            whole = pc.and_(pc.equal(items, pc.trunc(items)), pc.less(pc.abs(items), 2.0**63))
            digits = pc.if_else(whole, items, None).cast(pa.int64()).cast(pa.string())
            items = pc.coalesce(digits, items.cast(pa.string()))
        return items.cast(pa.large_string()).fill_null("").to_numpy(zero_copy_only=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise InputError(f"The column {name!r} holds values that are not text. Save it as text.") from None
