"""What a comparison will run: the task, each seed's rows and canaries, and each guard's strength."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist

import numpy as np

from tf_labelguard import guards
from tf_labelguard._base._errors import InputError
from tf_labelguard.pooling._choice import choose_groups
from tf_labelguard.tabular import Table, binary_labels, split_rows, time_order
from tf_labelguard.tabular._table import printable

MOST_ATTACKED_ROWS = 75_000
_HARMLESS_SHARE = 0.1  # Costs the model about 0.005 of AUC.
_LEAST_OF_RARER_CLASS = 150  # Gives an attack's AUC a standard error near 0.025.
_WANTED_OF_RARER_CLASS = 400
_LARGEST_SHARE = 0.5
_LARGEST_BOOST = 3.0  # With the largest share, this doubles the rarer class, so batches stay realistic.
_YARDSTICKS = ("none", "frozen")
_USUAL_STRENGTHS = ("sum-kl:0.16", "label-dp:1", "pooled:0.758")
_USUAL_LIMITS = (0.7311, 0.75)  # The proofs of those strengths give AUC 0.731.
_MILDEST_LIMIT = 0.95
_COMMON_RATE = 0.05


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


@dataclass(frozen=True)
class Settings:
    """How every guard is trained and attacked. Canaries are training rows with labels drawn at random."""

    epochs: int
    batch_size: int
    seeds: tuple[int, ...]
    canary_share: float = 0.0
    max_leak: float | None = None
    attacked_rows: int = MOST_ATTACKED_ROWS  # That the expensive attacks see, unless labels are rare.
    canary_boost: float = 1.0  # How many times likelier the rarer label is on a canary than on another row.
    separate_canary_run: bool = False  # So that the reported model has no canaries.
    all_attacks: bool = True

    def with_enough_canaries(self, training_rows: int, positive_rate: float) -> "Settings":
        """The fewest canaries that can measure a leak at this size and rate."""
        rarer_rate = min(positive_rate, 1 - positive_rate)
        rarer_rows = rarer_rate * training_rows
        if _HARMLESS_SHARE * rarer_rows >= _LEAST_OF_RARER_CLASS:
            return replace(self, canary_share=_HARMLESS_SHARE)
        share = min(_WANTED_OF_RARER_CLASS / rarer_rows, _LARGEST_SHARE)
        boost = min(_WANTED_OF_RARER_CLASS / (share * rarer_rows), _LARGEST_BOOST, 0.5 / rarer_rate)
        return replace(
            self, canary_share=round(share, 2), canary_boost=round(boost, 1), separate_canary_run=True
        )


def named_guards(names: Sequence[str]) -> list[guards.GuardSpec]:
    """With the yardsticks, since the gain that a guard keeps is measured between them."""
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(
            "Give the guards by name, such as ['none', 'label-dp:1'], since each run needs a new one. "
            "lg.guards.register names a guard of your own."
        )
    return [guards.parse(name) for name in dict.fromkeys([*names, *_YARDSTICKS])]


def default_guards(max_leak: float | None, positive_rate: float, *, sweep: bool) -> list[guards.GuardSpec]:
    further = _sweep(positive_rate) if sweep else []
    return named_guards([*_YARDSTICKS, "max-norm", *further, *_mildest_within(max_leak)])


def _mildest_within(limit: float | None) -> Sequence[str]:
    """The strengths whose stated bounds are just within the limit."""
    if limit is None or limit == 0.5 or _USUAL_LIMITS[0] <= limit <= _USUAL_LIMITS[1]:
        return _USUAL_STRENGTHS
    auc = min(limit, _MILDEST_LIMIT)
    strengths = {
        "sum-kl": (2 - math.sqrt(8 - 8 * auc)) ** 2,
        "label-dp": math.log(auc / (1 - auc)),
        "pooled": 2 * NormalDist().inv_cdf(auc) ** 2,
    }
    return [f"{name}:{0.99 * strength:.3g}" for name, strength in strengths.items()]  # Room to round up.


def _sweep(positive_rate: float) -> list[str]:
    """Strengths from safe to useful. The rarer the label, the less noise it takes to drown it."""
    rate = min(positive_rate, 1 - positive_rate)
    if rate >= _COMMON_RATE:
        epsilons, targets = [0.4, 1, 2], [0.04, 0.16, 0.64]
    else:
        # Beyond the log-odds, most rows that are reported positive are so: nothing is hidden.
        epsilons = [epsilon for epsilon in (1, 2, 4, 6) if epsilon <= math.log((1 - rate) / rate)]
        targets = [0.16, 0.64, 2.56, 10.24][: len(epsilons)]
    # Isotropic noise is a multiple of the mean row's power, of which a positive row has about 1 / rate.
    scale = 10 ** max(round(math.log10(0.1 / rate)), 0)
    return [
        "sum-kl-paper:0.16",
        *(f"isotropic:{power * scale}" for power in (25, 250, 2500)),
        *(f"sum-kl:{target}" for target in reversed(targets)),
        *(f"label-dp:{epsilon}" for epsilon in epsilons),
        "pooled:0.128",
    ]
