"""An export's signatures, and the two facts that travel in their names.

TF Serving tells a client nothing about a model but its signatures. So an export's run, and each input
that it does not read, is the name of a further signature that equals `serving_default`.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

SIGNATURE = "serving_default"
_RUN, _UNREAD = "run/", "unread/"


def check_run(run: str | None) -> None:
    if run is not None and not (isinstance(run, str) and re.fullmatch(r"[\w.-]{1,64}", run, re.ASCII)):
        raise ValueError(f"run must be 1 to 64 letters, digits, dots, dashes or underscores, but is {run!r}.")


def alias_names(run: str | None, unread: Iterable[str]) -> list[str]:
    return [*([_RUN + run] if run else []), *(_UNREAD + name for name in unread)]


def is_alias(name: str) -> bool:
    return name.startswith((_RUN, _UNREAD))


def input_specs(signature: Any) -> dict[str, tf.TensorSpec]:
    return {
        name: tf.TensorSpec(tf.TensorShape(x.tensor_shape), x.dtype) for name, x in signature.inputs.items()
    }


@dataclass(frozen=True)
class Metadata:
    """What a server says of one version."""

    version: int
    signature: Any
    run: str | None
    unread: frozenset[str]

    @classmethod
    def of(cls, version: int, signatures: Mapping[str, Any]) -> "Metadata":
        def after(prefix: str) -> list[str]:
            return [name.removeprefix(prefix) for name in signatures if name.startswith(prefix)]

        return cls(version, signatures[SIGNATURE], next(iter(after(_RUN)), None), frozenset(after(_UNREAD)))
