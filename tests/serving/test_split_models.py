"""A protected model, its halves and its shareable model all export."""

import json

import keras
import numpy as np
import pytest
from keras import layers

import tf_labelguard as lg
from tf_labelguard import serving
from tf_labelguard.serving._loaded import Loaded

RNG = np.random.default_rng(0)
ROWS = {"items": RNG.integers(9, size=(64, 3)), "example_id": np.arange(64), "price": RNG.random((64, 1))}
ROWS |= {"site": RNG.random((64, 2))}
READ = {"items": np.int32([[1, 2, 3, 0]]), "site": np.float32([[0.5, 1]]), "price": np.float32([[2]])}


def card(path):
    return json.loads((path / "assets.extra/model_card.json").read_text())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    items, site = keras.Input([None], dtype="int32", name="items"), keras.Input([2], name="site")
    price = keras.Input([1], name="price")
    deep, wide = (
        layers.Embedding(9, 4, mask_zero=True, name="deep")(items),
        layers.Dense(1, name="wide")(site),
    )
    logit = layers.Dense(1)(layers.Concatenate()([layers.GlobalAveragePooling1D()(deep), wide, price]))
    key_file = tmp_path_factory.mktemp("keys") / "labels.key"
    whole = keras.Model([items, site, price], logit)
    split = lg.protect(whole, cut=["deep", "wide"], ids="example_id", key_file=key_file)
    split.compile("sgd", keras.losses.BinaryCrossentropy(from_logits=True))
    split.fit(ROWS, RNG.integers(2, size=(64, 1)), verbose=0)
    return split


@pytest.mark.long
def test_the_whole_model_takes_no_ids_and_states_its_privacy(model, tmp_path):
    path = serving.export(model, tmp_path, ROWS)
    assert card(path)["inputs"]["items"] == {"dtype": "int32", "shape": [None, None]}
    assert (card(path)["inputs"].keys(), card(path)["unread_inputs"]) == (READ.keys(), ["example_id"])
    assert card(path)["privacy"] == json.loads(json.dumps(model.privacy_statement().to_dict()))
    assert card(path)["privacy"]["epsilon"] == 1
    np.testing.assert_allclose(Loaded(path).predict(READ)["output"], model.predict_on_batch(READ), atol=1e-6)
    assert list(card(serving.export(model, tmp_path, [*READ.values()]))["inputs"]) == list(READ)


@pytest.mark.long
def test_the_halves_together_give_the_models_scores(model, tmp_path):
    serving.export(model.partner, tmp_path / "partner", READ, run="a")
    cut = model.partner.predict_on_batch({name: READ[name] for name in model.partner_inputs})
    serving.export(model.head, tmp_path / "head", [*cut, READ["price"]], run="a")
    with (
        serving.Server(tmp_path / "partner", port=0, rest_port=0) as partner,
        serving.Server(tmp_path / "head", port=0, rest_port=0) as head,
    ):
        clients = [serving.Client(f"127.0.0.1:{server.port}", server.name) for server in (partner, head)]
        served = serving.predict_halves(*clients, READ)["output"]
    np.testing.assert_allclose(served, model.predict_on_batch(READ), atol=1e-6)


def test_the_shareable_model_holds_no_weight_of_the_head(model, tmp_path):
    path = serving.export(model.shareable(), tmp_path, ROWS)
    assert card(path)["inputs"].keys() == {"items", "site"} and card(path)["privacy"]["epsilon"] == 1
    stored = b"".join(file.read_bytes() for file in path.rglob("*") if file.is_file())
    assert model.partner.get_weights()[0].tobytes() in stored
    assert model.head.get_weights()[0].tobytes() not in stored


def test_an_unnamed_input_may_come_under_any_key_beside_the_ids(tmp_path):
    halves = (keras.Sequential([keras.Input([2]), layers.Dense(width)]) for width in (2, 1))
    split = lg.SplitModel(*halves, ids="id", key_file=tmp_path / "key")
    path = serving.export(split, tmp_path / "model", {"x": READ["site"], "id": [7]})
    assert (list(card(path)["inputs"]), card(path)["unread_inputs"]) == (["x"], ["id"])


def test_unnamed_and_subclassed_halves(tmp_path):
    class Partner(keras.Model):
        def call(self, x):
            return 2 * x

    for partner in (keras.Sequential([keras.Input([2]), layers.Dense(2)]), Partner()):
        split = lg.SplitModel(partner, keras.Sequential([layers.Dense(1)]), guard="sum-kl")
        expected = split.predict_on_batch(READ["site"])
        ((name, _),) = card(path := serving.export(split, tmp_path, READ["site"]))["inputs"].items()
        assert name in ("input", "features") and card(path)["privacy"]["epsilon"] is None
        np.testing.assert_allclose(Loaded(path).predict({name: READ["site"]})["output"], expected, atol=1e-6)
