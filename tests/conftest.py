import gc
import os
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Each core has a worker of its own, so further threads only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tracing makes many objects, and each full collection walks all of TensorFlow's.
gc.set_threshold(50_000, 20, 100)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Compiling a step takes seconds, so the XLA variant of a test runs with the long ones."""
    for item in items:
        if "xla" in getattr(getattr(item, "callspec", None), "id", "").split("-"):
            item.add_marker(pytest.mark.long)


@pytest.fixture(scope="session")
def data_dir():
    folder = os.environ.get("LABELGUARD_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set LABELGUARD_DATA to the folder of public data sets (docs/contributing.md)")
    return Path(folder)


@pytest.fixture
def key(tmp_path):
    """A key file with an empty account, whose noise is the same in every run."""
    from tf_labelguard.privacy._opening import create_throwaway_key

    return create_throwaway_key(tmp_path / "labels.key", 0)


@pytest.fixture(params=["native", "portable"])
def path(request):
    return request.param


@pytest.fixture
def mixed_precision():
    """Sets Keras's dtype policy for one test."""
    import keras

    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy("float32")
