"""Which certificate the active party answers. An authority may have signed many besides the partner's."""

from collections.abc import Callable
from pathlib import Path

import grpc

from tf_labelguard.parties._store import Store

_PEER = "peer.json"


def names_of(context: grpc.ServicerContext) -> list[str]:
    """The common name and alternative names in the caller's certificate. None without TLS."""
    facts = context.auth_context()
    names = [*facts.get("x509_common_name", ()), *facts.get("x509_subject_alternative_name", ())]
    return sorted({name.decode(errors="backslashreplace") for name in names})


class Peer:
    """Admits the certificate that has `name`. With no name, it keeps to the first one that was accepted."""

    def __init__(self, name: str | None, folder: Path, notify: Callable[[str], None]) -> None:
        self._name, self._notify = name, notify
        self._store = Store(
            folder, "", "Name the partner's certificate with `peer`, which replaces the file."
        )
        is_pinned = name is None and self._store.has(_PEER)
        self._pinned: list[str] | None = self._store.document(_PEER)["names"] if is_pinned else None

    @property
    def is_known(self) -> bool:
        return self._name is not None or self._pinned is not None

    def admits(self, names: list[str]) -> bool:
        if self._name is not None:
            return self._name.casefold() in map(str.casefold, names)
        return self._pinned in (None, names)

    def accept(self, names: list[str]) -> None:
        if self._pinned is not None:
            return
        self._store.save_document(_PEER, {"names": names})
        self._pinned = names
        if self._name is None:
            self._notify(
                f"No `peer` is named, so this `out` keeps to the first certificate that fitted: {names!a}. "
                "Check that it is the partner's."
            )
