import numpy as np
import pytest
from scipy.special import expit

from tf_labelguard.attacks import feature_leaks

ROWS = 2400


def label_dp_gradients(head_sees_ours):
    """A ReLU head's gradients under randomised labels, and columns that the label holder keeps."""
    rng = np.random.default_rng(0)
    embeddings, ours = rng.normal(size=(ROWS, 8)), rng.normal(size=ROWS)
    labels = rng.random(ROWS) < expit(0.4 * embeddings[:, 0] + 2.5 * ours - 1)
    reports = labels ^ (rng.random(ROWS) > expit(0.1))
    seen = ours * head_sees_ours
    weights = rng.normal(size=(8, 32))
    active = 0.3 * embeddings @ weights + seen[:, None] * rng.normal(size=32) > 0
    gradients = (expit(0.4 * embeddings[:, 0] + 2.5 * seen - 1) - reports)[:, None] * (active @ weights.T)
    columns = {
        "number": np.where(np.arange(ROWS) % 50, ours, np.nan),
        "text": np.where(ours > 0.5, "a", "b"),
        "label": labels,
        "theirs": embeddings[:, 1],
        "unrelated": rng.random(ROWS),
        "constant": np.ones(ROWS),
    }
    return gradients, columns, embeddings


@pytest.mark.parametrize("head_sees_ours", [True, False])
def test_only_columns_that_shape_the_gradient_are_found(head_sees_ours):
    gradients, columns, embeddings = label_dp_gradients(head_sees_ours)
    leaks = feature_leaks(gradients, columns, embeddings=embeddings)
    clear = [name for name, leak in leaks.items() if leak.is_clear]
    assert clear == (["number", "text", "label"] if head_sees_ours else [])
    assert (leaks["number"].leak.auc > 0.9) == head_sees_ours
    assert leaks["theirs"].baseline.auc > 0.98
    assert "constant" not in leaks


def test_an_example_that_repeats_is_not_remembered():
    rng = np.random.default_rng(0)
    ids = np.tile(np.arange(300), 8)
    gradients, column = rng.normal(size=(300, 8))[ids], {"ours": rng.random(300)[ids]}
    assert feature_leaks(gradients, column)["ours"].is_clear
    assert not feature_leaks(gradients, column, ids=ids)["ours"].is_clear


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="'age' has shape"):
        feature_leaks(np.ones((100, 2)), {"age": np.ones(99)})
    with pytest.raises(ValueError, match="NaN"):
        feature_leaks(np.full((100, 2), np.nan), {"age": np.ones(100)})
    assert feature_leaks(np.ones((3, 2)), {"age": [1, 2, 3]}) == {}
    assert not feature_leaks(np.zeros((400, 2)), {"age": np.arange(400)})["age"].is_clear
