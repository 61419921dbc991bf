"""Keys for trials whose gradients go to nobody."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tf_labelguard._base._files import create_secret
from tf_labelguard.privacy._account import open_lock


@contextlib.contextmanager
def throwaway_key(seed: int) -> Iterator[Path]:
    """A key file with an empty account, both deleted afterwards. The same seed gives the same noise."""
    with tempfile.TemporaryDirectory(prefix="labelguard-") as folder:
        key_file = Path(folder) / "labels.key"
        open_lock(Path(f"{key_file}.account")).close()
        secret = hashlib.sha256(b"throwaway/%d" % seed).hexdigest()
        create_secret(key_file, json.dumps({"format": 1, "key": secret}))
        yield key_file
