"""Under a proof, a partner's half that is known to have learnt without one is refused."""

import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import tf_labelguard as lg

AD = np.arange(64) % 4
FEATURES, LABELS = {"ad": AD, "id": np.arange(64)}, AD == 0
LOSS = keras.losses.BinaryCrossentropy(from_logits=True)


def plain_model(start="uniform"):
    ad = keras.Input([], dtype="int64", name="ad")
    return keras.Model({"ad": ad}, keras.layers.Dense(1)(keras.layers.Embedding(4, 2, start, name="cut")(ad)))


def trained(model, optimizer="sgd"):
    model.compile(optimizer, LOSS)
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


@pytest.mark.parametrize("start", ["uniform", "zeros", keras.initializers.RandomNormal(stddev=1e-4)])
def test_trained_weights_that_were_loaded_or_set_are_refused(start, protect, tmp_path):
    keras.utils.set_random_seed(0)
    source = trained(plain_model(start), keras.optimizers.Adam(0.2))
    source.save(tmp_path / "plain.keras")
    source.save_weights(tmp_path / "plain.weights.h5")
    loaded, assigned = plain_model(start), plain_model(start)
    loaded.load_weights(tmp_path / "plain.weights.h5")
    assigned.set_weights(source.get_weights())
    for plain in (loaded, assigned, keras.saving.load_model(tmp_path / "plain.keras", compile=False)):
        with pytest.raises(ValueError, match="partner_pretrained=True"):
            protect(plain)
        assert protect(plain, partner_pretrained=True).guard.has_proof


@pytest.mark.parametrize("policy", ["float32", "bfloat16"])
def test_fresh_weights_pass_also_when_they_are_copied(policy, protect, mixed_precision):
    def build():
        words = keras.Input([5], dtype="int64", name="words")
        vectors = keras.layers.BatchNormalization()(keras.layers.Embedding(10_000, 8)(words))
        cut = keras.layers.Dense(4, name="cut")(
            keras.layers.LSTM(4, recurrent_initializer="uniform")(vectors)
        )
        return keras.Model(words, keras.layers.Dense(1)(cut))

    mixed_precision(policy)
    (copy := build()).set_weights(build().get_weights())
    copy(np.arange(10).reshape(2, 5), training=True)  # Running statistics come from features.
    assert protect(copy).guard.has_proof


def test_a_protected_models_checkpoint_resumes(protect, tmp_path):
    first = trained(protect(plain_model()), keras.optimizers.Adam(0.2))
    first.save(tmp_path / "model.keras")
    first.save_weights(tmp_path / "model.weights.h5")
    loaded, assigned = protect(plain_model()), protect(plain_model())
    loaded.load_weights(tmp_path / "model.weights.h5")
    assigned.set_weights(first.get_weights())
    whole = keras.saving.load_model(tmp_path / "model.keras")
    assert lg.SplitModel(whole.partner, whole.head).guard.has_proof
    assert [trained(each).privacy_statement().epsilon for each in (loaded, assigned)] == [1, 1]


def test_weights_that_were_trained_under_a_proof_pass(protect):
    plain = plain_model("zeros")
    plain.compile("sgd", LOSS)
    first = trained(protect(plain))
    passive = lg.PassiveParty(first)
    passive.apply(np.ones_like(passive.embed(FEATURES)))
    assert trained(protect(plain)).privacy_statement().epsilon == 1


def test_the_search_for_earlier_training_does_not_break_another_thread(protect):
    is_done = threading.Event()

    def fill_tuples():
        while not is_done.is_set():
            tuple(time.sleep(1e-4) for _ in range(3))

    with ThreadPoolExecutor() as pool:
        filling = pool.submit(fill_tuples)
        try:
            assert all(protect(plain_model()).guard.has_proof for _ in range(3))
        finally:
            is_done.set()
    assert filling.exception() is None
