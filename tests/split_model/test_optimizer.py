"""The three optimizers behave as the one that the user gave."""

import keras
import numpy as np
import pytest

import tf_labelguard as lg

AD = np.arange(512) % 10
FEATURES, LABELS = {"ad": AD, "id": np.arange(512)}, AD < 3
LOSS = keras.losses.BinaryCrossentropy(from_logits=True)


@pytest.fixture
def compiled(key):
    def make(optimizer):
        keras.utils.set_random_seed(0)
        ad = keras.Input([], dtype="int64", name="ad")
        plain = keras.Model(ad, keras.layers.Dense(1)(keras.layers.Embedding(20, 4, name="cut")(ad)))
        model = lg.protect(plain, cut="cut", ids="id", key_file=key)
        model.compile(optimizer, LOSS)
        return model

    return make


def fit(model, **options):
    return model.fit(FEATURES, LABELS, batch_size=128, shuffle=False, verbose=0, **options)


@pytest.mark.parametrize(
    "spare_the_table",
    [
        lambda model, given: model.optimizer.exclude_from_weight_decay(var_names=["embeddings"]),
        lambda model, given: given.exclude_from_weight_decay(model.partner.weights),
        lambda model, given: setattr(model.optimizer, "weight_decay", 0.0),
    ],
)
def test_a_setting_after_compile_reaches_the_partners_optimizer(spare_the_table, compiled):
    model = compiled(given := keras.optimizers.AdamW(0.01, weight_decay=5.0))
    assert (model.optimizer.weight_decay, model.optimizer.beta_1) == (5.0, 0.9)
    spare_the_table(model, given)
    unseen = model.partner.get_weights()[0][10:]
    fit(model)
    np.testing.assert_array_equal(model.partner.get_weights()[0][10:], unseen)


def test_averaged_weights_are_swapped_in_for_both_halves_and_the_shadow(compiled):
    model, seen = compiled(keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.9)), []
    look = [
        keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: seen.append([weight.numpy() for weight in model.trainable_weights])
        )
        for _ in range(2)
    ]
    fit(model, callbacks=[look[0], keras.callbacks.SwapEMAWeights(swap_on_epoch=True), look[1]])
    assert all(np.abs(latest - averaged).max() > 0.01 for latest, averaged in zip(*seen, strict=True))
    for averaged, kept in zip(seen[1], model.trainable_weights, strict=True):
        np.testing.assert_allclose(averaged, kept.numpy(), atol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.callbacks.ModelCheckpoint("m.keras", save_best_only=True, initial_value_threshold=0.5),
        lambda: keras.callbacks.EarlyStopping(baseline=0.5),
    ],
)
def test_a_threshold_on_the_true_loss_is_refused(make, compiled):
    with pytest.raises(ValueError, match=r"threshold.*another scale"):
        fit(compiled("adam"), validation_split=0.5, callbacks=[make()])
