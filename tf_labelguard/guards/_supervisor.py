"""What `fit` is given."""

from typing import Any

import keras
import tensorflow as tf


def may_repeat(data: Any) -> bool:
    """Keras takes each row of an array once in an epoch. Of a data set or a generator nothing is known."""
    return not all(hasattr(part, "shape") for part in tf.nest.flatten(data) if part is not None)


def backup_dir_of(callbacks: Any) -> str | None:
    backups = [each for each in callbacks if isinstance(each, keras.callbacks.BackupAndRestore)]
    local = [str(each.backup_dir) for each in backups if "://" not in str(each.backup_dir)]
    return local[0] if local else None
