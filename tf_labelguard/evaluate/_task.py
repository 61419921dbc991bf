"""What to predict, who holds which column, and how the rows are split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard.pooling._choice import choose_groups
from tf_labelguard.tabular import Table, binary_labels, split_rows, time_order
from tf_labelguard.tabular._table import printable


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

    def with_canaries(self, share: float, seed: int, boost: float = 1.0) -> "Split":
        """Draws this share of the training labels anew, with the rarer one `boost` times as likely."""
        rng, rate = np.random.default_rng([seed, 2]), self.positive_rate
        canary_rate = boost * rate if rate <= 0.5 else 1 - boost * (1 - rate)
        canaries, labels = self.canaries.copy(), self.labels.copy()
        canaries[self.train] = rng.random(len(self.train)) < share
        labels[canaries] = rng.random(canaries.sum()) < canary_rate
        return replace(self, labels=labels, canaries=canaries)


@dataclass(frozen=True)
class Task:
    """A table with its labels, divided between the parties by column.

    Attributes:
        shadow: Those of `own` that may shape the partner's gradient under label DP.
        groups: The columns that may pool labels, if the user has named them.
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
        label: str | None,
        *,
        positive: str | None = None,
        partner: Sequence[str] | None = None,
        time: str | None = None,
    ) -> "Task":
        """Every column but the label is a feature: the partner's, unless `partner` names only some."""
        labels = binary_labels(table, label, positive).values
        features = [name for name in table.columns if name != label]
        for setting, names in (("`partner`", partner or ()), ("`time`", [time] if time else ())):
            table.require(names, setting)
            if label in names:
                raise InputError(f"{setting} names the label, {label}. Name features only.")
        theirs = [name for name in features if partner is None or name in partner]
        if not theirs:
            raise InputError("The partner has no feature. Drop fewer columns, or name some with `partner`.")
        own = [name for name in features if name not in theirs]
        return cls(table, labels, theirs, own, time_order(table, time) if time else None, label=label)

    def with_roles(self, shadow_inputs: Sequence[str], groups: Sequence[str]) -> "Task":
        for name in shadow_inputs:
            if name not in self.own:
                own = ", ".join(map(repr, self.own)) or "none, as `partner` or the cut leaves us no feature"
                raise InputError(f"`shadow_inputs` names {name!r}, which is not our own. Ours are {own}.")
        self.table.require([name for name in groups if name not in self.arrays], "`groups`")
        for name in groups:
            if name in (self.label, *self.own, *self.columns_of(self.own)):
                raise InputError(
                    f"`groups` names {name!r}, which the gradient would then reveal. Name the partner's."
                )
        return replace(self, shadow=list(dict.fromkeys(shadow_inputs)), groups=list(dict.fromkeys(groups)))

    def columns_of(self, inputs: Sequence[str]) -> list[str]:
        """The table's columns that hold these inputs."""
        return [name for name in self.table.columns if name in inputs or name.rpartition("[")[0] in inputs]

    def group_tokens(self, rows: np.ndarray) -> tuple[np.ndarray | None, str]:
        """Each row's tokens for pooled labels, if any column can serve, and the choice in words.

        The choice is made on `rows`, among `groups` or else all the partner's features. No label enters it.
        """
        features = {
            name: self.arrays[name] if name in self.arrays else self.table.columns[name].values
            for name in self.groups or self.partner
        }
        choice = choose_groups([{name: values[rows] for name, values in features.items()}])
        return np.stack(list(choice(features).values()), axis=1) if choice else None, printable(str(choice))

    def split(self, seed: int) -> Split:
        """70% of the rows train, 10% validate and 20% test: the latest if there is a time, else at random."""
        count = len(self.labels)
        shuffled = np.random.default_rng([seed, 0]).permutation(count)
        train, validation, test = split_rows(shuffled if self.oldest_first is None else self.oldest_first)
        for name, rows in (("training", train), ("test", test)):
            if len(np.unique(self.labels[rows])) < 2:
                raise InputError(
                    f"The {len(rows):,} {name} rows do not hold both classes, so no AUC can be measured. "
                    "Use more rows, or another `seed` or `time`."
                )
        return Split(self.labels, np.zeros(count, bool), train, validation, test)
