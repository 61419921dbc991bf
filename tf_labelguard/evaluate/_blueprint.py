"""What the comparison needs of a model, whoever wrote it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from tf_labelguard.evaluate._task import Split, Task

if TYPE_CHECKING:
    from tf_labelguard.split import SplitModel


@dataclass(frozen=True)
class Blueprint:
    """How to build and feed a model on one split of the rows.

    Attributes:
        assemble: Takes the keywords of `SplitModel`, and returns a new, uncompiled one with one logit.
        inputs: One array for each of its `partner_inputs` and then its `own_inputs`, indexed by row.
        optimizer: Returns a new optimizer.
        averaging: Whether predictions use a moving average of the weights.
    """

    assemble: Callable[..., "SplitModel"]
    inputs: Sequence[np.ndarray]
    optimizer: Callable[[], Any]
    averaging: bool = False


@runtime_checkable
class TableModel(Protocol):
    """A model that adapts to any table, as `reference.WideAndDeep` does."""

    def blueprint(self, task: Task, split: Split) -> Blueprint:
        """It may learn vocabularies and scales from the rows `split.train`, and from no others."""
