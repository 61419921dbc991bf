"""The secret that fixes each example's draw, and the file that holds it."""

import hashlib
import hmac
import json
import os
import secrets
import stat
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tf_labelguard import _account_core
from tf_labelguard._base._errors import InputError

# A key of this format is known to have an account. One of format 1 may never have had one.
FORMAT = 2
_SECRET_BYTES = 32


@dataclass(frozen=True)
class Key:
    """`Key()` is a new one. `is_throwaway` seeds the noise of pooled labels too, so that a trial repeats."""

    secret: bytes = field(default_factory=lambda: secrets.token_bytes(_SECRET_BYTES), repr=False)
    version: int = FORMAT
    is_throwaway: bool = False

    @property
    def fingerprint(self) -> int:
        """Tells keys apart, and nothing of the secret."""
        return digest(self.derived("fingerprint"))

    def derived(self, purpose: str) -> bytes:
        return hmac.digest(self.secret, purpose.encode(), "sha256")

    def draws(self, purpose: str, numbers: np.ndarray, tags: np.ndarray) -> np.ndarray:
        """Two 63-bit integers for each number and tag: the start of that ChaCha20 block."""
        words = np.frombuffer(self.derived(purpose), "<u4").tolist()
        return _account_core.keyed_draws(words, numbers.view(np.int64), tags)

    def as_text(self) -> str:
        document = {"format": FORMAT, "key": self.secret.hex()}
        return json.dumps(document | {"throwaway": True} if self.is_throwaway else document) + "\n"


def digest(*parts: object) -> int:
    """A positive int64."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little") + 1


def read_key(key_file: str | Path) -> Key:
    path = Path(key_file)
    status = path.stat()
    is_our_group = status.st_gid in (os.getegid(), *os.getgroups())  # As Kubernetes mounts a secret.
    if status.st_mode & (stat.S_IRWXO if is_our_group else stat.S_IRWXO | stat.S_IRWXG):
        raise InputError(
            f"Others may read the key file {path}, and it undoes the guard. Run chmod 600 on it."
        )
    try:
        document = json.loads(path.read_bytes())
        is_newer = document["format"] > FORMAT
        secret = b"" if is_newer else bytes.fromhex(document["key"])
    except (OSError, ValueError, KeyError, TypeError):
        is_newer, secret = False, b""  # The parser's message could quote the key.
    if is_newer:
        raise InputError(f"The key file {path} is from a newer tf_labelguard. Upgrade the package.")
    if len(secret) != _SECRET_BYTES:
        raise InputError(f"{path} is not a readable key file. Restore it from a backup.")
    return Key(secret, document["format"], document.get("throwaway", False))
