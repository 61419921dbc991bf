"""Under a proof, a partner's half that is known to have learnt without one is refused."""

import functools

import keras
import numpy as np
import pytest

import tf_labelguard as lg

AD = np.arange(64) % 4
FEATURES, LABELS = {"ad": AD, "id": np.arange(64)}, AD == 0
LOSS = keras.losses.BinaryCrossentropy(from_logits=True)


def plain_model():
    ad = keras.Input([], dtype="int64", name="ad")
    return keras.Model({"ad": ad}, keras.layers.Dense(1)(keras.layers.Embedding(4, 2, name="cut")(ad)))


def trained(model):
    model.compile("sgd", LOSS)
    is_split = isinstance(model, lg.SplitModel)
    model.fit(FEATURES if is_split else {"ad": AD}, LABELS, batch_size=64, verbose=0)
    return model


@pytest.fixture
def protect(key):
    return functools.partial(lg.protect, cut="cut", ids="id", key_file=key)


def test_plain_training_is_seen_in_the_model_its_halves_and_its_file(protect, tmp_path):
    plain = trained(plain_model())
    plain.save(tmp_path / "plain.keras")
    half, weights = keras.Model(plain.input, plain.get_layer("cut").output), plain.get_weights()
    for attempt in (
        lambda: lg.SplitModel(half, keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])),
        lambda: protect(plain),
        lambda: protect(keras.saving.load_model(tmp_path / "plain.keras")),
    ):
        with pytest.raises(ValueError, match="partner_pretrained=True"):
            attempt()
    with pytest.raises(ValueError, match="shadow has been trained"):
        protect(plain_model(), shadow=plain)
    assert protect(plain, partner_pretrained=True).guard.has_proof and protect(plain, guard="max-norm")
    np.testing.assert_equal(plain.get_weights(), weights)


def test_training_the_original_after_protect_is_seen_at_the_next_fit(protect):
    model = protect(plain := plain_model())
    trained(plain)
    with pytest.raises(ValueError, match="partner_pretrained=True"):
        trained(model)


def test_our_own_training_with_no_proof_is_remembered_in_the_file(protect, tmp_path):
    trained(protect(plain_model(), guard="max-norm")).save(tmp_path / "noisy.keras")
    noisy = keras.saving.load_model(tmp_path / "noisy.keras", compile=False)
    with pytest.raises(ValueError, match="partner_pretrained=True"):
        lg.SplitModel(noisy.partner, noisy.head)


def test_weights_that_were_only_set_or_trained_under_a_proof_pass(protect):
    plain = plain_model()
    plain.set_weights([weight + 1 for weight in plain.get_weights()])
    plain.compile("sgd", LOSS)
    first = trained(protect(plain))
    passive = lg.PassiveParty(first)
    passive.apply(np.ones_like(passive.embed(FEATURES)))
    assert trained(protect(plain)).privacy_statement().epsilon == 1
