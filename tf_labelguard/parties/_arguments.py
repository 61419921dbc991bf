"""What `serve` and `connect` both make of their arguments."""

from collections.abc import Sequence
from typing import Any

import keras

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._optimizers import fresh_copy
from tf_labelguard._base._tls import Tls
from tf_labelguard.evaluate import TableModel
from tf_labelguard.evaluate._halves import Encoding
from tf_labelguard.parties.rows._spool import Spool
from tf_labelguard.parties.runs._folder import ENCODER, Runs, readable
from tf_labelguard.parties.wire import _protocol
from tf_labelguard.split import SplitModel

_MOST_TIMEOUT = 10**8


def check_connection(
    address: str, tls: Tls | None, peer: object, plaintext: bool, match: str, timeout: float
) -> None:
    _checks.choice("match", match, _protocol.MATCHES)
    _checks.number("timeout", timeout, below=_MOST_TIMEOUT)
    if "/" in address or not address.rpartition(":")[2].isdecimal():
        raise InputError(f"The address must be host:port, such as 127.0.0.1:7000, but is {address!r}.")
    if (tls is not None) if plaintext else (tls is None or not (tls.ca and tls.certificate)):
        raise InputError(
            "Give tls=Tls(ca=, certificate=, key=) for mutual TLS, or plaintext=True alone on a trusted "
            "network."
        )
    if peer is not None and plaintext:
        raise InputError("`peer` names a certificate, and with `plaintext` there is none. Give only one.")


def as_names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def require_enough_rows(spool: Spool) -> None:
    if len(spool.ids) < _protocol.LEAST_ROWS:
        raise InputError(f"Give at least {_protocol.LEAST_ROWS} rows. The data has {len(spool.ids)}.")


def optimizer_for(
    model: Any, optimizer: keras.optimizers.Optimizer | str | None
) -> keras.optimizers.Optimizer | str:
    """By default a `TableModel`'s own, one with the settings of a compiled `SplitModel`'s, or Adam."""
    if optimizer is not None:
        return optimizer
    if isinstance(model, TableModel):
        return model.optimizer()
    if isinstance(model, SplitModel) and getattr(model, "optimizer", None):
        return fresh_copy(model.optimizer.head, follows_rate=False)
    return "adam"


def text_columns(runs: Runs, warm_start: bool) -> list[str]:
    """On a warm start, the columns that the first day read as text, whatever they hold today."""
    parent = runs.last_published() if warm_start else None
    fitted = readable(parent, ENCODER) if parent else {}
    return Encoding.from_dict(fitted).categorical if fitted else []
