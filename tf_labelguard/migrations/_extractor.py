"""The first format of `TIPRDC`, whose noise follows from the seed alone.

Such a model keeps that noise until it is trained further, since a second draw for a record would leak.
"""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tf_labelguard.tiprdc._release import Release

_UNMARKED, _SEED_ALONE = 0, 1
WARNING = (
    "This model keeps its stored noise, which follows from the seed alone: an edited record that is sent "
    "with the same seed gives the attribute away. Train it further, or train a new one, before you "
    "release edited records."
)


def noise_format(stored: Mapping[str, np.ndarray]) -> int:
    """Of a `.keras` or weights file."""
    return int(stored["noise_format"][()]) if "noise_format" in list(stored.keys()) else _SEED_ALONE


def marked_format(mark: int, steps: int, current: int) -> int:
    """A `tf.train.Checkpoint` of the first format has steps and no mark. A new model has neither."""
    return mark if mark != _UNMARKED else _SEED_ALONE if steps else current


class SeedOnlyRelease(Release):
    """Its noise is keyed by the seed itself."""

    def _keys(self, seeds: tf.Tensor, raw: object, x: object) -> tf.Tensor:
        return seeds
