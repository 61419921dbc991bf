import os
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


@pytest.fixture(scope="session")
def data_dir():
    folder = os.environ.get("LABELGUARD_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set LABELGUARD_DATA to the folder of public data sets (docs/development.md)")
    return Path(folder)


@pytest.fixture(params=["native", "portable"])
def path(request):
    return request.param


@pytest.fixture
def mixed_precision():
    """Sets Keras's dtype policy for one test."""
    import keras

    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy("float32")
