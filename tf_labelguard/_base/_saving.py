"""What every class that goes into a `.keras` file shares."""

from typing import Any

import keras

register = keras.saving.register_keras_serializable(package="tf_labelguard")  # A class decorator.


def with_format(config: dict[str, Any], version: int = 1) -> dict[str, Any]:
    return {**config, "format": version}


def read_format(config: dict[str, Any], newest: int = 1) -> dict[str, Any]:
    config = dict(config)
    if (found := config.pop("format", 1)) > newest:
        raise ValueError(f"This model has format {found}, from a newer tf_labelguard. Upgrade the package.")
    return config


def require_tensorflow() -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise RuntimeError(
            f"tf_labelguard cannot work on Keras's {backend} backend. Set KERAS_BACKEND=tensorflow."
        )
