"""What to predict, who holds which column, and how the rows are split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular import Table, binary_labels, split_rows, time_order

_MOST_UNBINNED_VALUES = 32


@dataclass(frozen=True)
class Split:
    """One seed's row numbers for training, validation and test, and the labels to train on."""

    labels: np.ndarray  # With the canaries' draws in place of their labels.
    canaries: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    @property
    def positive_rate(self) -> float:
        return float(self.labels[self.train].mean(dtype=float))


@dataclass(frozen=True)
class Task:
    """A table with its labels, divided between the parties by column.

    Attributes:
        shadow: Those of `own` that may shape the partner's gradient under label DP.
        groups: The columns whose values pool labels.
        arrays: The inputs of a user's model, by name.
        label: The table's label column, if the labels came from one.
    """

    table: Table
    labels: np.ndarray
    partner: list[str]
    own: list[str]
    oldest_first: np.ndarray | None = None
    shadow: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    label: str | None = None

    @classmethod
    def of(
        cls,
        table: Table,
        label: str,
        *,
        positive: str | None = None,
        partner: Sequence[str] | None = None,
        time: str | None = None,
    ) -> "Task":
        """Every column but the label is a feature: the partner's, unless `partner` names only some."""
        labels = binary_labels(table, label, positive).values
        features = [name for name in table.columns if name != label]
        for flag, names in (("--partner", partner or ()), ("--time", [time] if time else ())):
            table.require(names, flag)
            if label in names:
                raise InputError(f"{flag} names the label, {label}. Name features only.")
        theirs = [name for name in features if partner is None or name in partner]
        if not theirs:
            raise InputError("The partner has no feature. Drop fewer columns, or name some with --partner.")
        own = [name for name in features if name not in theirs]
        return cls(table, labels, theirs, own, time_order(table, time) if time else None, label=label)

    def group_tokens(self) -> np.ndarray | None:
        """A column for each of `groups`. Amounts with many values are cut into their deciles."""
        tokens = []
        for name in self.groups:
            column, fed = self.table.columns[name], self.arrays.get(name)
            if fed is not None and fed.dtype.kind in "iu":
                tokens.append(fed.reshape(-1))
            elif column.kind == "categorical" or column.distinct <= _MOST_UNBINNED_VALUES:
                tokens.append(np.unique(column.values, return_inverse=True)[1])
            else:
                deciles = np.nanquantile(column.values, np.arange(1, 10) / 10)
                tokens.append(np.where(column.missing, -1, np.searchsorted(deciles, column.values)))
        return np.stack([column.astype(np.int64) for column in tokens], axis=1) if tokens else None

    def split(self, seed: int) -> Split:
        """70% of the rows train, 10% validate and 20% test: the latest if there is a time, else at random."""
        count = len(self.labels)
        shuffled = np.random.default_rng([seed, 0]).permutation(count)
        train, validation, test = split_rows(shuffled if self.oldest_first is None else self.oldest_first)
        for name, rows in (("training", train), ("test", test)):
            if len(np.unique(self.labels[rows])) < 2:
                raise InputError(
                    f"The {len(rows):,} {name} rows do not hold both classes, so no AUC can be measured. "
                    "Use more rows, or another --seed or --time."
                )
        return Split(self.labels, np.zeros(count, bool), train, validation, test)
