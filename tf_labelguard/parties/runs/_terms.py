"""What the active party asks of a run, and the combinations that it refuses."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import keras

from tf_labelguard import guards
from tf_labelguard._base._errors import InputError
from tf_labelguard.guards._guard import Guard
from tf_labelguard.guards._sum_kl import SumKLNoise
from tf_labelguard.monitor import LeakageMonitor
from tf_labelguard.parties.runs._halves import HalfSpec
from tf_labelguard.parties.wire._protocol import MOST_BYTES
from tf_labelguard.split import SplitModel
from tf_labelguard.tabular._table import listing

_GUARD_SETTINGS = ("max_epsilon", "revision", "rows_per_user", "passes")


class SumKL(NamedTuple):
    """The most that all sightings of a row may add up to, and what those of one run do."""

    limit: float
    of_run: float


@dataclass(frozen=True, kw_only=True)
class Terms:
    """The arguments of `serve` that shape a run. `guard` is a name, or the `SplitModel` that holds one."""

    guard: guards.GuardSpec | SplitModel
    max_epsilon: float | None
    revision: int | None
    rows_per_user: int | None
    passes: int | None
    users: str | None
    looks: str | None
    groups: Sequence[str]  # Those that the partners must name, if the user says.
    label_output: int  # Which of the head's outputs `label` is for.
    weight: str | None
    sample_weights: str | None
    partners: int
    match: str
    warm_start: bool
    run_name: str
    epochs: int
    patience: int | None
    batch_size: int
    checkpoint_every: int
    optimizer: keras.optimizers.Optimizer | str
    monitor: LeakageMonitor | None
    seed: int | None

    @property
    def _described(self) -> guards.GuardSpec | Guard:
        return self.guard.guard if isinstance(self.guard, SplitModel) else self.guard

    @property
    def has_proof(self) -> bool:
        return bool(self._described.has_proof)

    @property
    def needs_groups(self) -> bool:
        return bool(self._described.needs_groups)

    @property
    def guard_name(self) -> str:
        if isinstance(self.guard, SplitModel):
            return str(self.guard.guard.privacy_statement().mechanism)
        return self.guard.text

    @property
    def own_key_file(self) -> Path | None:
        """The key that the user gave a `SplitModel`, which stands in for the one under `out`."""
        path = getattr(self._described, "key_file", None)
        return None if path is None else Path(path)

    @property
    def account_dir(self) -> str | None:
        return getattr(self._described, "account_dir", None)

    @property
    def sum_kl(self) -> SumKL | None:
        """Under a noise guard that divides its strength among passes."""
        if not isinstance(self.guard, SplitModel):
            limit, passes = self.guard.strength if self.guard.takes("passes") else None, self.passes
        elif isinstance(guard := self.guard.guard, SumKLNoise) and guard.noise_floor is None:
            limit, passes = guard.sum_kl, guard.passes
        else:
            return None
        return SumKL(limit, limit * self.epochs / (passes or self.epochs)) if limit else None

    def make_guard(self, key_file: Path, revision: int) -> Guard:
        assert isinstance(self.guard, guards.GuardSpec)
        given = {name: value for name in _GUARD_SETTINGS if (value := getattr(self, name)) is not None}
        return guards.make(self.guard, {**given, "key_file": key_file, "revision": revision})

    def identity(self, revision: int) -> tuple[Any, ...]:
        """Runs that differ in this are different runs. Settings at their defaults add nothing to it."""
        is_named = isinstance(self.guard, guards.GuardSpec)
        guard = (self.guard.name, self.guard.strength) if is_named else self.guard_name
        rows = (self.match, self.looks, revision) if revision else (self.match, self.looks)
        optional = (
            "rows_per_user",
            "passes",
            "users",
            "label_output",
            "weight",
            "sample_weights",
            "patience",
        )
        more = [(name, value) for name in optional if (value := getattr(self, name))]
        more += [("partners", self.partners)] if self.partners > 1 else []
        return guard, self.epochs, self.batch_size, self.seed, *rows, self.warm_start, self.run_name, *more

    def check(self, head: HalfSpec) -> None:
        for name in _GUARD_SETTINGS:
            if getattr(self, name) is None or (name, getattr(self, name)) == ("revision", 0):
                continue
            if isinstance(self.guard, SplitModel):
                raise InputError(f"A SplitModel has its guard already. Give `{name}` to lg.protect.")
            if not self.guard.takes(name):
                raise InputError(f"The guard {self.guard.name} has no use for `{name}`. Leave it out.")
        if isinstance(self.guard, SplitModel) and self.guard.guard._runtime.seed is not None:
            raise InputError("A guard with a seed has predictable noise. Make it without one.")
        if self.match == "partner":
            self._check_conversion_log(head)
        if self.looks and (self.needs_groups or not self.has_proof):
            raise InputError("`looks` is for label DP, the guard with a proof for each row. Leave it out.")
        if self.users and not self.has_proof:
            raise InputError("`users` is for a guard with a proof. Leave it out, or choose `guard=label-dp`.")
        if self.rows_per_user and not self.users:
            raise InputError("`rows_per_user` needs `users`, the column that names each row's user.")
        if self.groups and not self.needs_groups:
            raise InputError("`groups` are for pooled labels. Leave them out, or choose `guard=pooled`.")
        if self.sample_weights and not self.weight:
            raise InputError("`sample_weights` needs `weight`, the column that holds them.")
        if self.weight and not self.sample_weights and not isinstance(self.guard, SplitModel):
            raise InputError(
                "Say whether the partner knows the `weight` of each row: `sample_weights=public` if it does, "
                "as it does a click mask, and `sample_weights=private` if not."
            )
        if self.sum_kl and self.sum_kl.of_run > self.sum_kl.limit * (1 + 1e-9):
            raise InputError("`passes` counts every epoch of every run. Give at least as many as `epochs`.")
        if head.cut.most_bytes(self.batch_size) > MOST_BYTES:
            raise InputError(f"A batch of the cut would be over {MOST_BYTES:,} bytes. Lower `batch_size`.")

    def _check_conversion_log(self, head: HalfSpec) -> None:
        further = [name for place, name in enumerate(head.outputs) if place != self.label_output]
        if own := [*head.named_columns, *further, *filter(None, [self.looks, self.users, self.weight])]:
            raise InputError(
                f"With `match=partner`, the columns {listing(own)} would exist only for the rows that "
                "converted, and so be the label. Do without them, or use `match=intersect`."
            )
        if self.partners > 1:
            raise InputError(
                "`match=partner` is for one partner. With more `partners`, use `match=intersect`."
            )
