"""One call protects each of four common CTR models: what each partner tensor receives, and the AUC."""

import keras
import numpy as np
import pytest
from ctr_models import BATCH, MODELS, Received, click_log, fit, labels_for, loss_for, seeded
from sklearn.metrics import roc_auc_score
from support import folded_auc

import tf_labelguard as lg

ROWS = 20_000
FEATURES, BOUGHT, CLICKED = click_log(ROWS)
TEST_FEATURES, TEST_BOUGHT, _ = click_log(4000, seed=1)
IS_CANARY = np.random.default_rng(2).random(ROWS) < 0.3
LABELS = np.where(IS_CANARY[:, None], np.random.default_rng(3).random((ROWS, 1)) < 0.3, BOUGHT).astype("f")
# Three standard errors of an AUC on 1,800 positive and 4,200 negative canaries.
SAMPLING_ERROR = 0.022


def worst_leak(rows):
    """The best of length, each batch's main direction, and the part of a row that lies off it."""
    batches = rows.astype(float).reshape(-1, BATCH, rows.shape[1])
    along, across = [], []
    for batch, labels in zip(batches, LABELS.reshape(-1, BATCH), strict=True):
        main = np.linalg.eigh(batch.T @ batch)[1][:, -1]
        score = batch @ main / np.abs(batch @ main).mean()
        # The partner is told which way is positive.
        along.append(score if np.corrcoef(score, labels)[0, 1] > 0 else -score)
        across.append(np.linalg.norm(batch - np.outer(batch @ main, main), axis=1))
    scores = [np.linalg.norm(rows, axis=1), np.concatenate(along), np.concatenate(across)]
    return max(folded_auc(LABELS[IS_CANARY], score[IS_CANARY]) for score in scores)


def train(name, guard, epochs):
    keras.utils.set_random_seed(0)
    model, where = MODELS[name]()
    for layer in model.layers:  # So that only the gradient can teach the partner's half.
        if isinstance(layer, keras.layers.Embedding):
            layer.embeddings.assign(np.zeros(layer.embeddings.shape) + 0.01)
    model = lg.protect(model, **where, guard=guard, ids="example_id", **seeded(guard))
    model.compile(keras.optimizers.Adam(0.02), loss_for(name))
    fit(model, FEATURES, labels_for(name, LABELS, CLICKED), epochs=epochs, callbacks=[taps := Received()])
    scores = model.predict(TEST_FEATURES, batch_size=4000, verbose=0)
    learnt = roc_auc_score(TEST_BOUGHT, scores["bought"] if name == "esmm" else scores)
    leaks = {tap: max(map(worst_leak, np.split(rows, epochs))) for tap, rows in taps.rows().items()}
    print(name, guard, f"test AUC {learnt:.3f}", {tap: round(leak, 3) for tap, leak in leaks.items()})
    assert len(leaks) == len(keras.tree.flatten(where["cut"]))
    return leaks.values(), learnt


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("guard", "epochs", "limit"), [("label-dp:1", 2, 0.731 + SAMPLING_ERROR), ("sum-kl:0.16", 1, 0.68)]
)
def test_every_tap_is_within_the_limit_and_the_model_learns(name, guard, epochs, limit):
    leaks, learnt = train(name, guard, epochs)
    assert max(leaks) < limit
    assert learnt > 0.65


@pytest.mark.long
def test_the_leak_check_fails_with_no_guard():
    assert min(train("deepfm", "none", 1)[0]) > 0.9


@pytest.mark.long
def test_the_utility_check_fails_on_a_guard_that_sends_zeros():
    with np.errstate(all="ignore"), pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "worst_leak", lambda rows: 0.5)
        assert train("deepfm", "frozen", 1)[1] < 0.6
