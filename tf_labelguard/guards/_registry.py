"""The registry of guards by name, as `protect` and the command line take them: NAME or NAME:STRENGTH.

Names are checked without TensorFlow, which loads when a guard is made.
"""

import importlib.util
import math
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from tf_labelguard._base._errors import InputError

if TYPE_CHECKING:
    from tf_labelguard.guards._guard import Guard

_Factory = TypeVar("_Factory", bound=Callable[..., Any])


@dataclass(frozen=True)
class _Entry:
    factory: Callable[..., "Guard"]
    default_strength: float | None
    takes: tuple[str, ...]
    has_proof: bool
    yardstick: bool
    secret: bool
    needs_groups: bool


_ENTRIES: dict[str, _Entry] = {}


@dataclass(frozen=True)
class GuardSpec:
    """A guard's name and strength. `text` is how the user wrote them."""

    text: str
    name: str
    strength: float

    @property
    def has_proof(self) -> bool:
        """Whether a theorem bounds its leak."""
        return _ENTRIES[self.name].has_proof

    @property
    def yardstick(self) -> bool:
        """Whether it is only there to compare the real guards with."""
        return _ENTRIES[self.name].yardstick

    @property
    def secret(self) -> bool:
        """False if a partner could predict its noise."""
        return _ENTRIES[self.name].secret

    @property
    def needs_groups(self) -> bool:
        """Whether it reads the partner's groups, and must see all training rows first."""
        return _ENTRIES[self.name].needs_groups

    def takes(self, option: str) -> bool:
        """Whether it accepts this shared keyword, such as "seed"."""
        return option in _ENTRIES[self.name].takes


def register(
    name: str,
    *,
    strength: float | None = None,
    takes: Sequence[str] = (),
    has_proof: bool = False,
    yardstick: bool = False,
    secret: bool = True,
    needs_groups: bool = False,
) -> Callable[[_Factory], _Factory]:
    """Gives a guard class, or a function that makes a guard, a name.

    Args:
        name: Small letters, digits and hyphens. A built-in name cannot be replaced.
        strength: The default of the number in NAME:STRENGTH, which is the factory's first argument.
            None if it has no such number.
        takes: The shared keywords, such as "seed" or "key_file", that it accepts. The commands offer these
            to every guard, and pass on only those named here.
        has_proof, yardstick, secret, needs_groups: As on `GuardSpec`.

    Example:
        @lg.guards.register("strict-sum-kl", strength=0.04)
        def strict(sum_kl, **options):
            return lg.SumKLNoise(sum_kl=sum_kl, **options)

        assert lg.guards.make("strict-sum-kl").sum_kl == 0.04
    """
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise ValueError(f"A guard's name has small letters, digits and hyphens, but this is {name!r}.")

    def add(factory: _Factory) -> _Factory:
        if name in _ENTRIES and _ENTRIES[name].factory.__module__ == __name__:
            raise ValueError(f"The guard {name} is built in. Choose another name.")
        _ENTRIES[name] = _Entry(factory, strength, tuple(takes), has_proof, yardstick, secret, needs_groups)
        return factory

    return add


def names() -> list[str]:
    """The name of every registered guard."""
    return list(_ENTRIES)


def parse(text: str) -> GuardSpec:
    """Reads NAME or NAME:STRENGTH, such as "sum-kl:0.16". An unknown name or a bad strength is an error."""
    name, colon, given = text.partition(":")
    if name not in _ENTRIES:
        raise InputError(f"There is no guard named {name!r}. Choose from {', '.join(_ENTRIES)}.")
    default = _ENTRIES[name].default_strength
    if not colon:
        return GuardSpec(text, name, default or 0.0)
    if default is None:
        raise InputError(f"The guard {name} takes no strength. Write {name} alone.")
    try:
        strength = float(given)
    except ValueError:
        strength = math.nan
    if not 0 < strength < math.inf:
        raise InputError(f"The strength in {text!r} must be a number above 0, as in {name}:{default:g}.")
    return GuardSpec(text, name, strength)


def make(guard: str | GuardSpec, if_taken: Mapping[str, Any] | None = None, **options: Any) -> "Guard":
    """A new guard. It gets all of `options`, and those of `if_taken` that it has a use for."""
    spec = parse(guard) if isinstance(guard, str) else guard
    entry = _ENTRIES[spec.name]
    taken = {name: value for name, value in (if_taken or {}).items() if spec.takes(name)}
    strength = () if entry.default_strength is None else (spec.strength,)
    return entry.factory(*strength, **{**taken, **options})


def load_file(path: str | os.PathLike[str]) -> ModuleType:
    """Runs a Python file, which registers guards of its own."""
    file = Path(path)
    found = importlib.util.spec_from_file_location(f"labelguard_file_{file.stem}", file)
    if not file.is_file() or found is None or found.loader is None:
        raise InputError(f"{str(path)!r} is not a Python file. Name one that calls lg.guards.register.")
    sys.modules[found.name] = module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def _built_in(place: str, strength_keyword: str | None = None, **fixed: Any) -> Callable[..., "Guard"]:
    def factory(*strength: float, **options: Any) -> "Guard":
        import keras  # noqa: F401  First, because its import loads the guards.

        module_name, class_name = place.split(".")
        module = importlib.import_module(f"{__package__}.{module_name}")
        if strength_keyword is not None:
            if strength_keyword in options:
                raise ValueError(f"The guard's name sets {strength_keyword} already. Write it as NAME:VALUE.")
            options[strength_keyword] = strength[0]
        guard: Guard = getattr(module, class_name)(**{**options, **fixed})
        return guard

    return factory


_SHARED = ("seed", "path", "distance_correlation")
_POOLED = ("path", "distance_correlation", "key_file", "account_dir", "max_epsilon", "task", "revision")
_KEYED = (*_POOLED, "rows_per_user")

register("none", yardstick=True)(_built_in("_yardsticks.LeakageTap"))
register("frozen", yardstick=True)(_built_in("_yardsticks.SendZeros"))
register("max-norm", takes=_SHARED)(_built_in("_max_norm.MaxNormAlignment"))
register("max-norm-positives", takes=_SHARED)(_built_in("_max_norm.MaxNormAlignment", align="positives"))
register("isotropic", strength=25.0, takes=["seed"], yardstick=True, secret=False)(
    _built_in("_yardsticks.IsotropicNoise", "power")
)
register("sum-kl", strength=0.16, takes=(*_SHARED, "noise_floor", "passes"))(
    _built_in("_sum_kl.SumKLNoise", "sum_kl")
)
register("sum-kl-paper", strength=0.16, takes=_SHARED)(
    _built_in("_sum_kl.SumKLNoise", "sum_kl", noise_floor=0)
)
register("label-dp", strength=1.0, takes=_KEYED, has_proof=True)(_built_in("_label_dp.LabelDP", "epsilon"))
register("pooled", strength=0.758, takes=_POOLED, has_proof=True, needs_groups=True)(
    _built_in("_pooled.PooledLabels", "sum_kl")
)
