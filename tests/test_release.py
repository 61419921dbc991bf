"""What the first release offered and stored still works. That release wrote the samples in tests/stored."""

import shutil

import keras
import numpy as np
import pytest
from support import TESTS

import tf_labelguard as lg

X = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
LABELS = (X[:, :1] > 0.5).astype("float32")


def stored(kind):
    with np.load(TESTS / "stored" / "parties_format_1.npz") as arrays:
        state = {
            name.removeprefix(f"{kind}/"): arrays[name] for name in arrays if name.startswith(f"{kind}/")
        }
        return state, arrays[f"{kind}:next"]


@pytest.mark.parametrize("kind", ["label-dp", "sum-kl"])
def test_an_active_partys_state_resumes_with_the_same_gradients(kind, tmp_path):
    cut, own = keras.Input([3]), keras.Input([1])
    hidden = keras.layers.Dense(4, "tanh")(keras.layers.Concatenate()([cut, own]))
    head = keras.Model([cut, own], keras.layers.Dense(1)(hidden))
    if kind == "label-dp":
        key = tmp_path / "labels.key"
        shutil.copy(TESTS / "stored" / "label_dp_format_1.key", key)
        key.chmod(0o600)
        party = lg.ActiveParty(lg.LabelDP(head, epsilon=1, key_file=key, ledger_ids=300))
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
