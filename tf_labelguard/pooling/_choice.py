"""Chooses the groups of pooled labels from the partner's inputs. No label comes here.

Bins lie on a fixed grid whose step is a power of two. They have no fitted edges, so a value that is first
seen tomorrow has its bin already, and tomorrow's counts add to today's.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from tf_labelguard._base._errors import InputError
from tf_labelguard.pooling._tokens import MOST_COLUMNS, as_tokens, row_hashes

_WIDEST_INPUT = 64
_FEW_VALUES = 32  # A number that takes no more values needs no bins.
_BINS = 12
_FULLEST_EVEN_BIN = 0.28  # If an even bin would hold more of the values, they have a long tail.
_USEFUL_ROWS = 8  # The count of a smaller group is lost in its noise.
_LEAST_USEFUL_SHARE = 0.15
_MOST_TREND = 0.3  # The correlation between the rows of neighbouring codes.
_SAMPLE_SIZE = 2**15


@dataclass(frozen=True)
class Group:
    """One column of tokens, and how an input gives it.

    Attributes:
        index: Which column of the input, if it has several.
        kind: Each value is a token, or each bin of `width` on an even or a logarithmic scale.
    """

    input: str
    index: int | None = None
    kind: Literal["codes", "bins", "log bins"] = "codes"
    width: float = 0.0

    @property
    def source(self) -> str:
        return self.input if self.index is None else f"{self.input}[{self.index}]"

    @property
    def name(self) -> str:
        """It holds the grid, since counts on different grids must not be added up."""
        return self.source if self.kind == "codes" else f"{self.source} in {self.kind} of {self.width:g}"

    def tokens(self, values: np.ndarray) -> np.ndarray:
        if self.kind == "codes":
            return as_tokens(f"The group {self.name!r}", values)
        amounts = _amounts(values)
        with np.errstate(all="ignore"):
            if self.kind == "bins":
                bins = np.floor(amounts / self.width)
            else:
                bins = 2 * np.floor(np.log2(np.abs(amounts)) / self.width) + (amounts < 0)
        return np.nan_to_num(bins.clip(-(2.0**61), 2.0**61), nan=2.0**62).astype(np.int64)


@dataclass(frozen=True)
class GroupChoice:
    """Maps inputs to the columns of tokens that are pooled. `str` says what was chosen, and why not the rest.

    It is false if no input can serve as a group.
    """

    groups: tuple[Group, ...]
    left_out: Mapping[str, str]

    @property
    def inputs(self) -> list[str]:
        """The names of the inputs that it reads."""
        return sorted({group.input for group in self.groups})

    def __call__(self, inputs: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        columns = dict(_columns({name: inputs[name] for name in self.inputs if name in inputs}))
        tokens = {}
        for group in self.groups:
            if (values := columns.get(Group(group.input, group.index))) is None:
                raise InputError(f"The labels are pooled by {group.source!r}, which these rows lack.")
            tokens[group.name] = group.tokens(values)
        return tokens

    def __bool__(self) -> bool:
        return bool(self.groups)

    def __str__(self) -> str:
        sources = defaultdict(list)
        for group in self.groups:
            sources["As codes" if group.kind == "codes" else "In bins"].append(group.source)
        for source, reason in self.left_out.items():
            sources[f"Left out as {reason}"].append(source)
        return " ".join(f"{heading}: {', '.join(names)}." for heading, names in sorted(sources.items()))

    def to_json(self) -> dict[str, Any]:
        return {"groups": [asdict(group) for group in self.groups], "left_out": dict(self.left_out)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "GroupChoice":
        return cls(tuple(Group(**group) for group in stored["groups"]), dict(stored["left_out"]))


def choose_groups(batches: Iterable[Mapping[str, ArrayLike]]) -> GroupChoice:
    """Reads the partner's inputs once, in bounded memory. Their order and batching make no difference.

    Text and integers are codes, and are left out if they are nearly unique. Floats and times are amounts,
    and are cut into bins unless they take few values. Floats that are all whole may be either, and are used
    both ways unless their histogram is jagged, as that of IDs is. Each column of a [rows, columns] input is
    judged by itself.
    """
    samples: dict[Group, _ValueSample] = defaultdict(_ValueSample)
    names: set[str] = set()
    for batch in batches:
        names.update(batch)
        for column, values in _columns(batch):
            samples[column].add(values)
    unread = names - {column.input for column in samples}
    groups: list[Group] = []
    left_out = dict.fromkeys(sorted(unread), "not a few values for each row")
    for column in sorted(samples, key=lambda column: (column.input, column.index or 0)):
        if not (found := samples[column].groups(column)):
            left_out[column.source] = "constant" if samples[column].is_constant else "nearly unique"
        elif len(groups) + len(found) > MOST_COLUMNS:
            left_out[column.source] = f"beyond the first {MOST_COLUMNS} groups"
        else:
            groups += found
    return GroupChoice(tuple(groups), left_out)


class _ValueSample:
    """The exact row counts of those values of a column whose hashes are the smallest."""

    def __init__(self) -> None:
        self._keys = np.empty(0, np.int64)
        self._counts: np.ndarray = np.empty(0)
        self._unmerged: list[np.ndarray] = []
        self._rows, self._halvings, self._is_amount = 0, 0, False

    def add(self, values: np.ndarray) -> None:
        self._is_amount = values.dtype.kind in "fmM"
        if self._is_amount:
            keys = np.where(np.isnan(amounts := _amounts(values)), np.nan, amounts + 0.0).view(np.int64)
        else:
            keys = as_tokens("An input", values)
        self._rows += len(keys)
        self._unmerged.append(keys[self._is_sampled(keys)])
        if len(self._unmerged) > 256 or sum(map(len, self._unmerged)) > _SAMPLE_SIZE:
            self._merge()

    def _is_sampled(self, keys: np.ndarray) -> np.ndarray:
        twice_mixed = row_hashes(np.stack([keys, np.ones_like(keys)], axis=1))
        return twice_mixed <= np.uint64((2**64 - 1) >> self._halvings)

    def _merge(self) -> None:
        keys = np.concatenate([self._keys, *self._unmerged])
        counts = np.append(self._counts, np.ones(len(keys) - len(self._keys)))
        self._keys, places = np.unique(keys, return_inverse=True)
        self._counts, self._unmerged = np.bincount(places, counts), []
        while len(self._keys) > _SAMPLE_SIZE:
            self._halvings += 1
            kept = self._is_sampled(self._keys)
            self._keys, self._counts = self._keys[kept], self._counts[kept]

    @property
    def is_constant(self) -> bool:
        return len(self._keys) <= 1

    def _is_jagged(self) -> bool:
        """Whether some values are far commoner than others, with no trend between neighbours, as IDs are."""
        counts = self._counts[np.argsort(self._keys.view(np.float64))]
        sizes = np.log(counts) - np.log(counts).mean()
        is_beyond_chance = sizes.var() > 2 * np.mean(1 / counts)
        return bool(is_beyond_chance and np.mean(sizes[1:] * sizes[:-1]) < _MOST_TREND * sizes.var())

    def groups(self, column: Group) -> list[Group]:
        self._merge()
        if self.is_constant:
            return []
        rows_in_small_groups = self._counts[self._counts < _USEFUL_ROWS].sum() * 2**self._halvings
        repeats = 1 - rows_in_small_groups / self._rows >= _LEAST_USEFUL_SHARE
        if not self._is_amount:
            return [column] if repeats else []
        values = self._keys.view(np.float64)
        values = values[np.isfinite(values)]
        if len(values) < 3 or (repeats and len(values) <= _FEW_VALUES):
            return [column]
        if repeats and (values == np.round(values)).all():
            return [column] if self._is_jagged() else [column, _binned(column, values)]
        return [_binned(column, values)]


def _binned(column: Group, values: np.ndarray) -> Group:
    """Judges by distinct values, so that one very common value, such as 0, does not hide the others."""
    even = Group(column.input, column.index, "bins", _width(values))
    fullest = np.unique(even.tokens(values), return_counts=True)[1].max()
    if fullest <= max(2, _FULLEST_EVEN_BIN * len(values)):
        return even
    return Group(column.input, column.index, "log bins", _width(np.log2(np.abs(values[values != 0]))))


def _width(values: np.ndarray) -> float:
    low, high = np.quantile(values / _BINS, [0.005, 0.995])
    return float(2 ** np.round(np.log2(high - low))) if high > low else 1.0


def _amounts(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "M":
        values = values - np.datetime64(0, "s")
    return values / np.timedelta64(1, "s") if values.dtype.kind == "m" else values.astype(np.float64)


def _columns(inputs: Mapping[str, ArrayLike]) -> Iterator[tuple[Group, np.ndarray]]:
    """The inputs' columns. Images, long vectors and lists of uneven length have none."""
    for name, given in inputs.items():
        values = np.asarray(given)
        if values.dtype.kind == "O" and any(np.ndim(value) for value in values.flat[:1]):
            continue
        if values.ndim == 1 or values.shape[1:] == (1,):
            yield Group(name), values.reshape(-1)
        elif values.ndim == 2 and values.shape[1] <= _WIDEST_INPUT:
            for index, column in enumerate(values.T):
                yield Group(name, index), column
