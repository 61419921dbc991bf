"""The arguments of `serve` and `connect`, and the combinations that they refuse."""

import logging
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import keras

from tf_labelguard import guards
from tf_labelguard._base import _checks
from tf_labelguard._base._compat import fresh_copy
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._tls import Tls
from tf_labelguard.evaluate import TableModel
from tf_labelguard.guards._guard import Guard
from tf_labelguard.guards._sum_kl import SumKLNoise
from tf_labelguard.monitor import LeakageMonitor
from tf_labelguard.parties.matching._seats import Peers, Seating, as_names
from tf_labelguard.parties.rows._reading import Columns
from tf_labelguard.parties.runs._halves import HalfSpec, head_spec, partner_spec
from tf_labelguard.parties.wire._protocol import MATCHES, MOST_BYTES
from tf_labelguard.split import SplitModel
from tf_labelguard.tabular._table import listing

_MOST_TIMEOUT = 10**8
_DEFAULT_GUARD = guards.parse("label-dp:1")
_GUARD_SETTINGS = ("max_epsilon", "revision", "rows_per_user", "passes")


@dataclass(repr=False)  # `data` may hold labels.
class Terms:
    """The arguments of `connect`, which `serve` has too. The docstrings of those two explain them.

    Attributes:
        spec: This side's half of `model`.
        columns: What it reads of `data`.
    """

    model: keras.Model | TableModel
    data: Any
    _: KW_ONLY
    ids: str
    address: str
    out: str | os.PathLike[str] = "labelguard-passive"
    tls: Tls | None = None
    peer: str | None = None
    plaintext: bool = False
    match: str = "exact"
    warm_start: bool = False
    groups: Sequence[str] = ()
    optimizer: keras.optimizers.Optimizer | str | None = None
    timeout: float = 300.0
    on_step: Callable[[int, int], None] | None = None
    on_notice: Callable[[str], None] | None = None

    def __post_init__(self) -> None:
        _checks.not_keras_2(model=self.model, optimizer=self.optimizer)
        _checks.choice("match", self.match, MATCHES)
        self._check_connection()
        self.warm_start, self.groups = bool(self.warm_start), as_names(self.groups)
        if self.optimizer is None:
            self.optimizer = _default_optimizer(self.model)
        self.spec, self.columns = self._half_and_columns()

    def notify(self, message: str) -> None:
        try:
            (self.on_notice or warnings.warn)(message)
        except Warning:  # Warnings are errors in this process, and the other side would see it stop.
            logging.getLogger("tf_labelguard").warning(message)

    def _check_connection(self) -> None:
        _checks.number("timeout", self.timeout, below=_MOST_TIMEOUT)
        if "/" in self.address or not self.address.rpartition(":")[2].isdecimal():
            raise InputError(
                f"The address must be host:port, such as 127.0.0.1:7000, but is {self.address!r}."
            )
        if self.tls if self.plaintext else not (self.tls and self.tls.ca and self.tls.certificate):
            raise InputError(
                "Give tls=Tls(ca=, certificate=, key=) for mutual TLS, or plaintext=True alone on a trusted "
                "network."
            )
        if self.peer is not None and self.plaintext:
            raise InputError("`peer` names a certificate, and with `plaintext` there is none. Give only one.")

    def _half_and_columns(self) -> tuple[HalfSpec, Columns]:
        spec = partner_spec(self.model)
        return spec, Columns(ids=self.ids, inputs=spec.inputs, more={"groups": self.groups})


@dataclass(kw_only=True, repr=False)
class ActiveTerms(Terms):
    """The arguments of `serve`.

    Attributes:
        chosen_guard: The one that `guard` names, or a `SplitModel`'s own.
        sum_kl, sum_kl_left: Under a noise guard that divides its strength among passes, what this run uses
            of it on each row, and what that leaves for all other runs. Otherwise 0.
        label_output: Which of the head's outputs `label` is for.
    """

    out: str | os.PathLike[str] = "labelguard-active"
    peer: Peers | None = None  # type: ignore[assignment]
    label: str | None = None
    positive: str | None = None
    partners: int = 1
    dry_run: bool = False
    guard: str | guards.GuardSpec | None = None
    max_epsilon: float | None = None
    revision: int | None = None
    users: str | None = None
    rows_per_user: int | None = 1
    passes: int | None = None
    looks: str | None = None
    shadow_inputs: Sequence[str] = ()
    cut_tensors: int | None = None
    public: Sequence[str] = ()
    weight: str | None = None
    sample_weights: str | None = None
    run_name: str = ""
    epochs: int = 6
    patience: int | None = None
    batch_size: int = 1024
    monitor: LeakageMonitor | None = None
    checkpoint_every: int = 100
    seed: int | None = None
    on_listen: Callable[[int], None] | None = None

    def __post_init__(self) -> None:
        _checks.not_keras_2(guard=self.guard, monitor=self.monitor)
        self._check_values()
        super().__post_init__()
        self.chosen_guard = self._choose_guard()
        self.has_proof, self.needs_groups = self.chosen_guard.has_proof, self.chosen_guard.needs_groups
        self.sum_kl, self.sum_kl_left = self._sum_kl()
        self._check_combinations()
        if self.match == "partner":
            self._check_conversion_log()
        self.seating = Seating(self.spec.cut, self.partners, self.peer)

    @property
    def guard_name(self) -> str:
        guard = self.chosen_guard
        return guard.text if isinstance(guard, guards.GuardSpec) else guard.privacy_statement().mechanism

    @property
    def guard_settings(self) -> dict[str, float]:
        """Those that were given."""
        return {name: value for name in _GUARD_SETTINGS if (value := getattr(self, name))}

    def _sum_kl(self) -> tuple[float, float]:
        if isinstance(guard := self.chosen_guard, guards.GuardSpec):
            limit, passes = guard.strength if guard.takes("passes") else 0.0, self.passes
        elif isinstance(guard, SumKLNoise) and guard.noise_floor is None:
            limit, passes = guard.sum_kl or 0.0, guard.passes
        else:
            return 0.0, 0.0
        used = limit * self.epochs / (passes or self.epochs)
        return used, limit * (1 + 1e-9) - used  # With room for rounding.

    def identity(self, revision: int) -> tuple[Any, ...]:
        """Runs that differ in this are different runs. Settings at their defaults add nothing to it."""
        chosen = self.chosen_guard
        guard = (chosen.name, chosen.strength) if isinstance(chosen, guards.GuardSpec) else self.guard_name
        rows = (self.match, self.looks, revision) if revision else (self.match, self.looks)
        optional = "rows_per_user", "passes", "users", "label_output", "weight", "sample_weights", "patience"
        more = [(name, value) for name in optional if (value := getattr(self, name))]
        if self.partners > 1:
            more.append(("partners", self.partners))
        return guard, self.epochs, self.batch_size, self.seed, *rows, self.warm_start, self.run_name, *more

    def _check_values(self) -> None:
        """Also gives each one form, since they enter a run's identity."""
        for name in ("partners", "rows_per_user", "epochs", "batch_size", "checkpoint_every"):
            setattr(self, name, _checks.count(name, getattr(self, name)))
        for name, least in {"revision": 0, "seed": 0, "passes": 1, "patience": 1, "cut_tensors": 1}.items():
            if getattr(self, name) is not None:
                setattr(self, name, _checks.count(name, getattr(self, name), least=least))
        if self.max_epsilon is not None:
            self.max_epsilon = _checks.number("max_epsilon", self.max_epsilon)
        if self.sample_weights is not None:
            self.sample_weights = _checks.choice("sample_weights", self.sample_weights, ("public", "private"))
        self.rows_per_user = None if self.rows_per_user == 1 else self.rows_per_user
        self.run_name = str(self.run_name)

    def _half_and_columns(self) -> tuple[HalfSpec, Columns]:
        shadow_inputs, public = as_names(self.shadow_inputs), as_names(self.public)
        head = head_spec(self.model, self.partners, self.cut_tensors, shadow_inputs, public)
        guarded = [name for name in head.outputs if name not in head.public]
        if len(guarded) > 1 and self.label not in guarded:
            raise InputError(
                f"The outputs {listing(guarded)} are all guarded, so each gets the column of its name. Give "
                "one of them as `label`, or name those that the partner has in `public`."
            )
        self.label_output = head.outputs.index(self.label if self.label in guarded else guarded[0])
        return head, Columns(
            ids=self.ids,
            inputs=head.inputs,
            is_labelled=True,
            label=self.label,
            positive=self.positive,
            other_labels=[name for place, name in enumerate(head.outputs) if place != self.label_output],
            weight=self.weight,
            users=self.users,
            is_conversion_log=self.match == "partner",
            more={"shadow_inputs": head.shadow_columns, "looks": [self.looks] if self.looks else []},
        )

    def _choose_guard(self) -> guards.GuardSpec | Guard:
        if isinstance(self.model, SplitModel):
            given = [name for name in ("guard", "shadow_inputs", "public") if getattr(self, name)]
            if names := [*given, *self.guard_settings]:
                raise InputError(f"A SplitModel has its guard already. Give `{names[0]}` to lg.protect.")
            if self.model.guard._runtime.seed is not None:
                raise InputError("A guard with a seed has predictable noise. Make it without one.")
            return self.model.guard
        guard = guards.parse(self.guard) if isinstance(self.guard, str) else self.guard or _DEFAULT_GUARD
        if not isinstance(guard, guards.GuardSpec):
            raise InputError(
                'guard must be a name such as "label-dp:1". Give a guard object to lg.SplitModel.'
            )
        if not guard.secret:
            raise InputError(
                f"{guard.name} is a yardstick whose noise is not secret. Choose another `guard`."
            )
        if unused := [name for name in self.guard_settings if not guard.takes(name)]:
            raise InputError(f"The guard {guard.name} has no use for `{unused[0]}`. Leave it out.")
        return guard

    def _check_combinations(self) -> None:
        if self.tls and not self.peer:
            raise InputError(
                "An authority may have signed many certificates. Name the partner's with `peer`."
            )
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
        if self.weight and not self.sample_weights and not isinstance(self.model, SplitModel):
            raise InputError(
                "Say whether the partner knows the `weight` of each row: `sample_weights=public` if it does, "
                "as it does a click mask, and `sample_weights=private` if not."
            )
        if self.sum_kl_left < 0:
            raise InputError("`passes` counts every epoch of every run. Give at least as many as `epochs`.")
        if self.spec.cut.most_bytes(self.batch_size) > MOST_BYTES:
            raise InputError(f"A batch of the cut would be over {MOST_BYTES:,} bytes. Lower `batch_size`.")

    def _check_conversion_log(self) -> None:
        helpers = filter(None, [self.looks, self.users, self.weight])
        if own := [*self.spec.named_columns, *self.columns.other_labels, *helpers]:
            raise InputError(
                f"With `match=partner`, the columns {listing(own)} would exist only for the rows that "
                "converted, and so be the label. Do without them, or use `match=intersect`."
            )
        if self.partners > 1:
            raise InputError(
                "`match=partner` is for one partner. With more `partners`, use `match=intersect`."
            )


def _default_optimizer(model: keras.Model | TableModel) -> keras.optimizers.Optimizer | str:
    if isinstance(model, TableModel):
        return model.optimizer()
    if isinstance(model, SplitModel) and getattr(model, "optimizer", None):
        return fresh_copy(model.optimizer.head, follows_rate=False)
    return "adam"
