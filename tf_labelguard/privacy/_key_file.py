"""The secret that fixes each example's draw."""

import json
import os
import secrets
from pathlib import Path

from tf_labelguard._base._files import create_secret

_FORMAT = 1


def load(path: str, *, may_create: bool) -> bytes:
    file = Path(path)
    if not file.exists():
        if not may_create:
            raise ValueError(
                f"The key file {path} is missing, and a new key would randomise every label afresh. "
                "Restore the file, or set the layer's key_file to where it is now."
            )
        create_secret(file, json.dumps({"format": _FORMAT, "key": secrets.token_hex(32)}) + "\n")
    if os.name == "posix" and file.stat().st_mode & 0o077:
        raise ValueError(
            f"Others may read the key file {path}, and it undoes the guard. Run chmod 600 on it."
        )
    try:
        document = json.loads(file.read_bytes())
        version = document["format"]
        key = bytes.fromhex(document["key"]) if version == _FORMAT else b""
    except (OSError, ValueError, KeyError, TypeError):
        version, key = _FORMAT, b""  # The parser's message could quote the key.
    if version != _FORMAT:
        raise ValueError(f"The key file {path} is from a newer tf_labelguard. Upgrade the package.")
    if len(key) != 32:
        raise ValueError(f"{path} is not a readable key file. Restore it, or name a new path for a new key.")
    return key
