import numpy as np
import pytest
from ml_dtypes import bfloat16

from tf_labelguard.attacks import Batch, leak_report

GRADIENTS = np.arange(24.0).reshape(4, 6)
LABELS = np.array([0, 1, 0, 1])


@pytest.mark.parametrize(
    "labels", [LABELS == 1, LABELS.tolist(), LABELS.astype("f2"), LABELS[:, None], np.eye(2)[LABELS]]
)
def test_labels_in_any_form(labels):
    assert Batch(GRADIENTS, labels).labels.tolist() == [False, True, False, True]


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.longdouble])
def test_gradients_of_any_rank_and_float_type(dtype):
    assert leak_report(GRADIENTS.reshape(4, 2, 3).astype(dtype), LABELS) == leak_report(GRADIENTS, LABELS)


def test_the_callers_buffer_may_be_reused():
    buffer = GRADIENTS.copy()
    batch = Batch(buffer, LABELS)
    buffer[:] = 0
    assert (batch.gradients == GRADIENTS).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [-1, 1, -1, 1]}, "other than 0 and 1"),
        ({"labels": [0, 0.777, 0, 1]}, "other than 0 and 1"),
        ({"labels": [0, np.nan, 0, 1]}, "other than 0 and 1"),
        ({"labels": ["777"] * 4}, "real numbers"),
        ({"labels": [0, 1]}, "2 rows"),
        ({"labels": np.ones((4, 2))}, "not one-hot"),
        ({"labels": np.eye(4)}, "shape"),
        ({"gradients": 777.0}, "single value"),
        ({"gradients": [[777.0], [1, 2], [], []]}, "rectangular"),
        ({"gradients": GRADIENTS * 1j}, "real numbers"),
        ({"gradients": np.ones((4, 0))}, "at least one value"),
        ({"clean": np.ones((4, 5))}, "same shape"),
        ({"embeddings": np.ones((3, 5))}, "3 rows"),
        ({"ids": np.full(4, 777.0)}, "integers or strings"),
        ({"ids": np.ones((4, 2), int)}, "shape"),
        ({"canaries": [777, 0, 0, 0]}, "canaries"),
        ({"if_negative": GRADIENTS}, "both or neither"),
    ],
)
def test_bad_arrays_are_refused_without_showing_them(change, message):
    with pytest.raises(ValueError, match=message) as error:
        Batch(**{"gradients": GRADIENTS, "labels": LABELS, **change})
    assert "777" not in str(error.value)
