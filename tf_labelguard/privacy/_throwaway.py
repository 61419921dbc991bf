"""Keys for trials whose gradients go to nobody."""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tf_labelguard.privacy._key import Key
from tf_labelguard.privacy._opening import create


@contextlib.contextmanager
def throwaway_key(seed: int) -> Iterator[Path]:
    """A key file with an empty account, both deleted afterwards. The same seed gives the same noise."""
    with tempfile.TemporaryDirectory(prefix="labelguard-") as folder:
        yield create_throwaway_key(Path(folder) / "labels.key", seed)


def create_throwaway_key(path: Path, seed: int) -> Path:
    secret = hashlib.sha256(b"throwaway/%d" % seed).digest()
    create(Key(secret, is_throwaway=True), path, Path(f"{path}.account"))
    return path
