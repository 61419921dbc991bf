import numpy as np
import pytest

from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular import binary_labels, class_labels


@pytest.fixture
def labels(read):
    def labels(texts, positive=None):
        table = read("x,y\n" + "".join(f'7,"{text}"\n' for text in texts))
        return binary_labels(table, "y", positive)

    return labels


@pytest.mark.parametrize(
    ("texts", "positive", "expected", "shown"),
    [
        (["0", "1", "1.0"], None, [0, 1, 1], "1"),
        (["+1", "-1"], None, [1, 0], "1"),
        (["no", "Yes", "NO"], None, [0, 1, 0], "Yes"),
        (["TRUE", "FALSE"], None, [1, 0], "TRUE"),
        (["0", "1"], "0", [1, 0], "0"),
        (["cat", "dog"], "dog", [0, 1], "dog"),
        (["4.5", "5.0", "3"], "4.5,5", [1, 1, 0], "4.5,5"),
        (["4.5", "5.0", "3"], ">=4.5", [1, 1, 0], ">=4.5"),
        (["0.1", "0.2", "0.3"], "<=0.2", [1, 1, 0], "<=0.2"),
        (["<=50K", ">50K"], ">50K", [0, 1], ">50K"),
        ([">5", "7", "3"], ">5", [1, 0, 0], ">5"),
        (["a,b", "a", "b"], "a,b", [1, 0, 0], "a,b"),
    ],
)
def test_labels(labels, texts, positive, expected, shown):
    result = labels(texts, positive)
    assert (result.values.tolist(), result.values.dtype, result.positive) == (expected, np.float32, shown)


@pytest.mark.parametrize(
    ("texts", "positive", "message"),
    [
        (["0", "", "1"], None, "missing in 1 of 3"),
        (["1", "1"], None, "only one value"),
        (["1", "2"], None, "which is positive with `positive`"),
        (["0", "1", "2"], None, "3 values.*not two"),
        (["a", "b"], "c", "'c' is not a value"),
        (["a", "b", "c"], "a,d", "'d' is not a value"),
        (["a", "b"], ">1", "compares numbers"),
        (["1", "2"], ">2", "matches no row"),
        (["1", "2"], "1,2", "matches every row"),
        (["2024-01-01", "2024-01-02"], None, "holds dates"),
    ],
)
def test_bad_labels(labels, texts, positive, message):
    with pytest.raises(InputError, match=message):
        labels(texts, positive)


@pytest.mark.parametrize(("column", "positive"), [("text", "c"), ("text", ">1"), ("number", ">2")])
def test_an_error_names_the_flag_that_was_given(read, column, positive):
    with pytest.raises(InputError, match=r"^--private-positive"):
        class_labels(read("text,number\na,1\nb,2\n"), column, positive, "--private", "--private-positive")


def test_many_values_are_counted_and_not_shown(labels):
    with pytest.raises(InputError, match="50 values") as caught:
        labels([f"secret{index}" for index in range(50)])
    assert "secret" not in str(caught.value)
