"""A folder of a party's state."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tf_labelguard._base import _store

FORMAT = 2
CHECKPOINT = "checkpoint.npz"
NEW_RUN_CURE = (
    "Restore it from a backup, or begin a new run by giving the active party a new `run_name`. Keep `out` "
    "as it is: it holds the key, so under label DP the new run spends no more epsilon."
)


class Store(_store.Store):
    """`name` is the folder's lasting name, which a draft does not have yet."""

    def __init__(self, folder: Path, name: str | None = None, cure: str = NEW_RUN_CURE) -> None:
        super().__init__(folder, folder.name if name is None else name, version=FORMAT, cure=cure)

    def checkpoint(self) -> tuple[int, dict[str, np.ndarray]]:
        """The step that comes next, and the party's state before it."""
        with np.load(io.BytesIO(self.read(CHECKPOINT))) as arrays:
            state = dict(arrays)
        return int(state.pop("step")), state

    def save_checkpoint(self, step: int, state: Mapping[str, Any]) -> None:
        np.savez(buffer := io.BytesIO(), **state, step=step)
        self.write(CHECKPOINT, [buffer.getvalue()])
