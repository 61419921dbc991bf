"""What every guard in the registry promises, each within its own limit. A user's own guard is among them."""

import keras
import numpy as np
import pytest
from ctr_models import BATCH, Received, Tap, click_log, fit, seeded
from sklearn.metrics import roc_auc_score
from support import TESTS, folded_auc, norm_leak

import tf_labelguard as lg

lg.guards.load_file(TESTS.parent / "examples" / "own_guard.py")

FEATURES, BOUGHT, _ = click_log(20 * BATCH)
CANARIES = (np.random.default_rng(1).random(BOUGHT.shape) < 0.2).astype("float32")


def direction_leak(rows, labels):
    return folded_auc(labels, rows @ np.linalg.eigh(rows.T @ rows)[1][:, -1])


# The attack that each guard claims to stop, and the most that it may read on labels that nothing predicts.
# Max-norm reaches P(|Z| < 1) = 0.68, and a proof 0.731. Three standard errors are 0.022.
LIMITS = {
    "none": (norm_leak, None),
    "frozen": (norm_leak, 0.5),
    "max-norm": (norm_leak, 0.71),
    "max-norm-positives": (norm_leak, 0.71),
    "isotropic": (norm_leak, 0.6),
    "sum-kl": (direction_leak, 0.64),
    "sum-kl-paper": (direction_leak, 0.64),
    "label-dp": (direction_leak, 0.753),
    "pooled": (direction_leak, 0.753),
    "unit-length": (direction_leak, 0.67),
}


def protected(name):
    keras.utils.set_random_seed(0)
    item = keras.Input([], dtype="int32", name="item")
    cut = Tap(name="cut")(keras.layers.Embedding(40, 8, "zeros")(item))
    last = keras.layers.Dense(1, bias_initializer=keras.initializers.Constant(-1.4))
    options = {"ids": "example_id", "groups": "item", **seeded(name)}
    return lg.protect(keras.Model(item, last(cut)), cut="cut", guard=name, **options)


def compile_and_fit(model, labels, rate, **options):
    model.compile(keras.optimizers.Adam(rate), keras.losses.BinaryCrossentropy(from_logits=True), **options)
    fit(
        model,
        FEATURES,
        labels,
        callbacks=[taps := Received(), monitor := lg.LeakageMonitor(attacks=["norm"])],
    )
    return taps.rows()["cut"], monitor.report


def assert_within_limit(name, sent):
    attack, limit = LIMITS[name]
    assert np.isfinite(sent).all()
    if limit is None:  # The same check must fail on no guard.
        assert norm_leak(sent, CANARIES) > 0.95 and direction_leak(sent, CANARIES) > 0.95
    else:
        assert attack(sent, CANARIES) <= limit


@pytest.mark.parametrize("name", lg.guards.names())
def test_it_holds_its_limit_and_the_monitor_sees_what_the_tap_does(name):
    model = protected(name)
    sent, report = compile_and_fit(model, CANARIES, 1e-3)
    assert_within_limit(name, sent)
    lengths = np.linalg.norm(sent, axis=1).reshape(-1, BATCH)
    by_batch = np.array([*map(roc_auc_score, CANARIES.reshape(-1, BATCH), lengths)]) - 0.5
    assert abs(by_batch.mean()) - 0.02 < report.leaks["norm"].auc - 0.5 < abs(by_batch).mean() + 0.02
    assert model.guard.has_proof == lg.guards.parse(name).has_proof
    assert (model.privacy_statement().epsilon is not None) == model.guard.has_proof

    for labels in (np.zeros((7, 1)), np.ones((1, 1))):  # Odd batches are guarded too.
        model.train_on_batch({key: column[: len(labels)] for key, column in FEATURES.items()}, labels)
        assert np.isfinite(model.partner.get_layer("cut").latest.numpy()).all()


@pytest.mark.parametrize("name", lg.guards.names())
def test_the_partner_learns_unless_zeros_are_sent(name):
    model = protected(name)
    compile_and_fit(model, BOUGHT, 0.05)
    scores = model.predict(FEATURES, batch_size=len(BOUGHT), verbose=0)
    assert (roc_auc_score(BOUGHT, scores) > 0.65) == (name != "frozen")


@pytest.mark.long
@pytest.mark.parametrize("name", lg.guards.names())
def test_it_holds_after_a_reload_under_xla_and_float16(name, tmp_path, mixed_precision):
    mixed_precision("mixed_float16")
    protected(name).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    sent = compile_and_fit(model, CANARIES, 1e-3, jit_compile=True)[0].astype(float)
    attack, limit = LIMITS[name]
    # The noise is secret here, so the limit gets three more standard errors.
    assert attack(sent, CANARIES) > 0.95 if limit is None else attack(sent, CANARIES) <= limit + 0.022


def test_names_are_checked():
    with pytest.raises(ValueError, match="built in"):
        lg.guards.register("sum-kl")(lg.SumKLNoise)
    for text, message in (("sum-kl:0", "above 0"), ("none:1", "no strength"), ("dp", "no guard named")):
        with pytest.raises(ValueError, match=message):
            lg.guards.parse(text)
