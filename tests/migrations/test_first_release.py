"""Keys, layers and party states that release 89a01bb stored. It had no account."""

import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from reports import LOGITS, reading_party, reports
from split import click_data
from support import TESTS

import tf_labelguard as lg

X = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
LABELS = (X[:, :1] > 0.5).astype("float32")
STORED_IDS = np.arange(1024) + 2**40


@pytest.fixture
def old_key(tmp_path):
    (key := tmp_path / "labels.key").write_bytes((TESTS / "stored" / "label_dp_format_1.key").read_bytes())
    key.chmod(0o600)
    return key


def stored(kind):
    with np.load(TESTS / "stored" / "parties_format_1.npz") as arrays:
        state = {
            name.removeprefix(f"{kind}/"): arrays[name] for name in arrays if name.startswith(f"{kind}/")
        }
        return state, arrays[f"{kind}:next"]


@pytest.mark.parametrize("kind", ["label-dp", "sum-kl"])
def test_an_active_partys_state_resumes_with_the_same_gradients(kind, old_key):
    cut, own = keras.Input([3]), keras.Input([1])
    hidden = keras.layers.Dense(4, "tanh")(keras.layers.Concatenate()([cut, own]))
    head = keras.Model([cut, own], keras.layers.Dense(1)(hidden))
    if kind == "label-dp":
        party = lg.ActiveParty(lg.LabelDP(head, epsilon=1, key_file=old_key))
    else:
        party = lg.ActiveParty(head, guard=lg.SumKLNoise(noise_floor=64, seed=0))
    state, expected = stored(kind)
    party.restore(state)
    for gradient in expected:
        sent = party.train_step(X[:, :3], LABELS, features=X[:, 3:], ids=np.arange(256))
        np.testing.assert_allclose(sent, gradient, atol=1e-4 * np.abs(gradient).max())
    assert party.privacy_statement().epsilon == (1 if kind == "label-dp" else None)


def test_a_passive_partys_state_resumes():
    party = lg.PassiveParty(keras.Sequential([keras.Input([4]), keras.layers.Dense(3)]))
    state, expected = stored("passive")
    party.restore(state)
    party.apply(party.embed(X) / 256)
    np.testing.assert_allclose(party.predict(X), expected, atol=1e-5)


def test_a_key_keeps_its_draws_and_gets_an_account_only_once(old_key):
    _, drawn = lg.randomize_labels(epsilon=1, ids=0, key_file=old_key)(
        [STORED_IDS[:32]], tf.zeros(32, tf.int32)
    )
    assert "".join(map(str, drawn.numpy())) == "00010100000011010000100100000001"
    assert (reports(reading_party(old_key), np.ones(32), STORED_IDS[:32].astype(str)) == drawn.numpy()).all()
    shutil.rmtree(f"{old_key}.account")
    old_key.with_suffix(".key.mark").unlink()
    with pytest.raises(ValueError, match="start_account"):
        lg.randomize_labels(epsilon=1, ids=0, key_file=old_key)


def test_a_layer_becomes_a_protected_model_whose_first_labels_stand(old_key, tmp_path):
    (x, y), own = click_data(), click_data(seed=5)[0][:, :2]
    old = keras.saving.load_model(TESTS / "stored" / "label_dp_format_1.keras")
    features = dict(zip((each.name for each in old.inputs), (x, own, STORED_IDS), strict=True))
    before = old.predict([*features.values()], batch_size=1024, verbose=0)
    with pytest.raises(ValueError, match="to_protected"):
        old.fit([*features.values()], y, verbose=0)

    (untouched := tmp_path / "copy.key").write_bytes(old_key.read_bytes())
    untouched.chmod(0o600)
    model = lg.migrations.to_protected(old, key_file=old_key)
    np.testing.assert_allclose(model.predict(features, batch_size=1024, verbose=0), before, atol=1e-6)
    assert model.guard.spent_epsilon == 1
    model.compile("adam", LOGITS)
    assert model.fit(features, 1 - y, batch_size=1024, verbose=0).history["epsilon"] == [1]
    first = reports(reading_party(untouched), y[:, 0], STORED_IDS)
    assert (reports(reading_party(old_key), 1 - y[:, 0], STORED_IDS) == first).all()
