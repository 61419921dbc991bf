"""The receiver's view of a release's noise, measured by taking the clean features away."""

import hmac
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from exports import features, table_release
from scipy import stats

from tf_labelguard import serving, tiprdc
from tf_labelguard.migrations._extractor import SeedOnlyRelease
from tf_labelguard.serving._loaded import Loaded

X = np.random.default_rng(0).normal(size=(3000, 4)).astype("f")
SEEDS = np.arange(6000).reshape(-1, 2)
KEY = bytes(range(32))


def silent(kind=tiprdc.Release, deviation=1.0, preprocessing=None):
    """A release whose features are its noise."""
    zero = keras.Sequential([keras.Input([4]), keras.layers.Dense(20, kernel_initializer="zeros")])
    return kind(zero, deviation, preprocessing)


class Unread(keras.layers.Layer):
    """Only the digest reads its weight."""

    def __init__(self):
        super().__init__()
        self.weight = self.add_weight((1000,), "ones")

    def call(self, x):
        return x


def noise(release, x=X, seeds=SEEDS):
    return release({"x": x, "noise_seed": seeds})["features"].numpy()


def correlation(one, other):
    return abs(np.corrcoef(one.ravel(), other.ravel())[0, 1])


def test_the_noise_is_gaussian_and_the_same_for_a_record_in_any_batch():
    release = silent()
    drawn = noise(release)
    assert stats.kstest(drawn.ravel(), "norm").pvalue > 0.001
    assert np.abs(np.corrcoef(drawn.T) - np.eye(20)).max() < 0.08
    np.testing.assert_allclose(
        noise(release, X[9:4:-1].astype(float), SEEDS[9:4:-1]), drawn[9:4:-1], atol=1e-5
    )
    np.testing.assert_array_equal(noise(release, 0 * X), noise(release, np.zeros_like(X)))  # Some are -0.0.
    compiled = tf.function(release, jit_compile=True)({"x": X[:9], "noise_seed": SEEDS[:9]})["features"]
    np.testing.assert_allclose(compiled, drawn[:9], atol=1e-4)
    with pytest.raises(ValueError, match="new_seeds"):
        release({"x": X})


@pytest.mark.parametrize(("kind", "subtractable"), [(tiprdc.Release, False), (SeedOnlyRelease, True)])
def test_no_edit_and_no_second_version_meets_the_same_noise(kind, subtractable):
    release = silent(kind)
    drawn, nudged = noise(release), np.where([0, 0, 1, 0], np.nextafter(X, 9), X)
    others = [noise(release, nudged), noise(release, X[:, ::-1]), noise(silent(kind, deviation=2.0))]
    release.extractor.weights[1].assign([1e-20] + [0] * 19)
    others.append(noise(release))
    assert [correlation(drawn, other) > 0.03 for other in others] == [subtractable] * 4
    one_seed = noise(release, seeds=np.tile(SEEDS[5], (3000, 1)))
    assert (one_seed.std(0).max() < 0.01) == subtractable


def test_behind_any_preprocessing_the_noise_follows_the_content():
    release = silent(preprocessing=keras.layers.Rescaling(1 / 3))
    assert correlation(noise(release), noise(release, X + 1e-3)) < 0.03
    np.testing.assert_allclose(noise(release, X[:3].astype(float), SEEDS[:3]), noise(release)[:3], atol=1e-5)
    release, rows = table_release()
    padded = {
        **rows,
        "Home town": np.array([f" {town}\N{NO-BREAK SPACE}" for town in rows["Home town"]], object),
    }
    np.testing.assert_array_equal(features(release, padded), features(release, rows))


@pytest.mark.parametrize("filler", [0, -1, -(2**63)])
def test_one_unset_seed_is_refused_and_under_xla_gives_nan(filler):
    release, seeds = silent(), np.array([[1, 2], [filler, filler]])
    for call in (release, tf.function(release)):
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="noise_seed is unset"):
            call({"x": X[:2], "noise_seed": seeds})
    compiled = tf.function(release, jit_compile=True)({"x": X[:2], "noise_seed": seeds})["features"]
    assert np.isnan(compiled).mean(1).tolist() == [0, 1]


@pytest.mark.long
def test_seeds_as_text_give_the_same_noise_in_python_and_in_an_export(tmp_path):
    release, seeds = silent(), tiprdc.derive_seeds(KEY, range(50))
    texts, drawn = tiprdc.seeds_as_text(seeds), noise(release, X[:50], seeds)
    np.testing.assert_array_equal(
        noise(release, X[:50], tf.constant([text.upper() for text in texts])), drawn
    )
    for bad in ("", "12", "g" * 32, "0" * 32):
        with pytest.raises(ValueError, match="noise_seed"):
            noise(release, X[:1], tf.constant([bad]))
    path = serving.export(release, tmp_path, {"x": X[:50], "noise_seed": seeds})
    served = tf.saved_model.load(path).signatures["text_seeds"](x=X[:50], noise_seed=tf.constant(texts))
    np.testing.assert_allclose(served["features"], drawn, atol=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="unset"):
        Loaded(path).predict({"x": X[:50], "noise_seed": 0 * seeds})
    assert (path / "assets.extra/tf_serving_warmup_requests").exists()
    assert not json.loads((path / "assets.extra/model_card.json").read_text())["host_ops"]


@pytest.mark.long
def test_an_export_digests_its_weights_once_and_draws_the_same_noise(tmp_path):
    release, rows = silent(preprocessing=Unread()), {"x": X[:9], "noise_seed": SEEDS[:9]}
    path = serving.export(release, tmp_path, rows)
    loaded = tf.saved_model.load(path)
    for weight in (weight for weight in loaded.weights if weight.shape == [1000]):
        weight.assign_add(tf.ones(1000))  # A digest at each request would notice this.
    served = loaded.signatures["serving_default"](**rows)["features"]
    np.testing.assert_allclose(served, release(rows)["features"], atol=1e-5)
    release.preprocessing.weight.assign_add(tf.ones(1000))
    assert np.std(served - release(rows)["features"]) > 1


def test_derived_seeds_follow_the_key_and_the_id_however_it_is_held():
    (seven,) = tiprdc.derive_seeds(KEY, [7])
    expected = hmac.digest(KEY, b"tf_labelguard noise seed 1\0" + b"7", "sha256")[:16].hex()
    assert tiprdc.seeds_as_text([seven]).tolist() == [expected]
    for ids in ([7.0], ["7"], [b"7"], np.uint8([7]), np.array([[7]]), tf.constant(["7"]), np.array(["7"])):
        assert tiprdc.derive_seeds(KEY, ids).tolist() == [seven.tolist()]
    many = [tiprdc.derive_seeds(key, [2**70, 2**70 + 1, "07", 7]) for key in (KEY, "another secret, as text")]
    assert len(np.unique(many)) == 16
    assert tiprdc.derive_seeds(KEY, []).shape == (0, 2)


@pytest.mark.parametrize("ids", [[None], [np.nan], [""], [1.5], [2.0**60], np.float32([2**25]), "abc", 7])
def test_an_id_that_names_no_one_record_is_refused(ids):
    with pytest.raises(ValueError, match="ID"):
        tiprdc.derive_seeds(KEY, ids)


def test_a_weak_key_is_refused():
    for key in (b"short", bytes(32), 2**200, None):
        with pytest.raises(ValueError, match="token_bytes"):
            tiprdc.derive_seeds(key, [1])
