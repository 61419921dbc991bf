"""Splits a table by rows into training, validation and test, and by columns between the parties."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tf_labelguard._errors import InputError
from tf_labelguard.tabular import Encoder, Table, binary_labels, split_rows, time_order

if TYPE_CHECKING:
    from tf_labelguard.reference import Side


@dataclass(frozen=True)
class Task:
    """What to predict, and who holds which column."""

    table: Table
    labels: np.ndarray
    partner: list[str]
    own: list[str]
    oldest_first: np.ndarray | None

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
        return cls(table, labels, theirs, own, time_order(table, time) if time else None)


@dataclass(frozen=True)
class Dataset:
    partner: "Side"
    own: "Side"
    labels: np.ndarray  # With the canaries' draws in place of their labels.
    canaries: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    def inputs(self, rows: np.ndarray) -> list[np.ndarray]:
        """Both sides' IDs and numbers, then the example IDs."""
        sides = (self.partner.features, self.own.features)
        return [*(array[rows] for side in sides for array in (side.ids, side.numeric)), rows]


def prepare(task: Task, seed: int, canary_share: float = 0.0) -> Dataset:
    rng, count = np.random.default_rng([seed, 0]), task.table.rows
    order = rng.permutation(count) if task.oldest_first is None else task.oldest_first
    train, validation, test = split_rows(order)
    for name, rows in (("training", train), ("test", test)):
        if len(np.unique(task.labels[rows])) < 2:
            raise InputError(
                f"The {len(rows):,} {name} rows do not hold both classes, so no AUC can be measured. "
                "Use more rows, or another --seed or --time."
            )

    canaries, labels = np.zeros(count, bool), task.labels.copy()
    canaries[train] = rng.random(len(train)) < canary_share
    labels[canaries] = rng.random(canaries.sum()) < task.labels[train].mean()

    from tf_labelguard.reference import Side  # Not earlier: it loads TensorFlow.

    def side(names: list[str]) -> Side:
        encoder = Encoder.fit(task.table, names, train)
        return Side(encoder.view(task.table), encoder.vocabulary_size, len(train))

    return Dataset(side(task.partner), side(task.own), labels, canaries, train, validation, test)
