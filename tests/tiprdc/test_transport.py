import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats
from sklearn.ensemble import HistGradientBoostingClassifier
from support import folded_auc

from tf_labelguard import serving, tiprdc
from tf_labelguard.serving._loaded import Loaded
from tf_labelguard.tiprdc._codes import Coder, Coding, as_column
from tf_labelguard.tiprdc._transport import _move

ROWS = 6000
RNG = np.random.default_rng(0)
SEX, AGE, SKILL = RNG.random(ROWS) < 0.4, RNG.integers(20, 70, ROWS), RNG.normal(size=ROWS)
OLD = AGE >= 45
COLUMNS = {
    "sex": np.where(SEX, "f", "m").astype(object),
    "age": AGE.astype("f"),
    "height": np.where(RNG.random(ROWS) < 0.3 * OLD, np.nan, RNG.normal(175 - 15 * SEX, 6)),
    "job": np.array(["nurse", "pilot", "", "judge"], object)[RNG.binomial(3, 0.2 + 0.4 * SEX + 0.3 * OLD)],
    "score": SKILL + OLD,
    "constant": np.ones(ROWS),
}
SEEDS = RNG.integers(2**63, size=(ROWS, 2))


@pytest.fixture(scope="module")
def model():
    return tiprdc.Transport.learn(
        {name: x[:4000] for name, x in COLUMNS.items()}, {"sex": SEX[:4000], "age": OLD[:4000]}
    )


def released(model, **changed):
    rows = {**COLUMNS, "noise_seed": SEEDS, **changed}
    return model({name: tf.constant(x) for name, x in rows.items()})["features"].numpy()


def read(features, labels):
    trees = HistGradientBoostingClassifier(max_iter=30).fit(features[:4000], labels[:4000])
    return folded_auc(labels[4000:], trees.predict_proba(features[4000:])[:, 1])


@pytest.mark.long
def test_it_hides_two_attributes_and_keeps_the_rest(model):
    features = released(model)
    assert max(read(features, SEX), read(features, OLD), read(features, SEX ^ OLD)) < 0.57
    assert read(features, SKILL > 0) > 0.95
    unmoved = released(model, sex=np.full(ROWS, "m", object), age=np.full(ROWS, 30.0))
    assert min(read(unmoved, SEX), read(unmoved, OLD)) > 0.8, (
        "an extractor that ignores the attributes must fail"
    )


@pytest.mark.long
@pytest.mark.parametrize("changed", [{"sex": np.full(ROWS, " NA", object)}, {"age": np.full(ROWS, np.nan)}])
def test_a_record_whose_attribute_is_missing_gives_nothing_away(model, changed):
    features = released(model, **changed)
    assert max(read(features, labels) for labels in (SEX, OLD, SKILL > 0)) < 0.57
    np.testing.assert_allclose(features.mean(0), released(model).mean(0), atol=0.06)


@pytest.mark.parametrize(("values", "misspelt"), [(["f", "m"], "M"), ([0.0, 1.0], 2.0)])
def test_a_private_value_that_training_never_saw_is_refused(values, misspelt):
    coder = Coder([], [Coding.of_attribute("group", as_column("group", values * 40), np.arange(80) % 2)])
    assert coder({"group": tf.constant(values)})["group"].numpy().tolist() == [1, 2]
    with pytest.raises(ValueError, match="'group' holds a value that training never saw"):
        coder({"group": tf.constant([values[0], misspelt])})


@pytest.mark.parametrize("keeps_order", [False, True])
def test_a_move_gives_the_target_law_and_a_category_stays_when_it_can(keeps_order):
    source, target, rng = (
        np.array([0.1, 0.6, 0.3, 0]),
        np.array([0.3, 0.1, 0.2, 0.4]),
        np.random.default_rng(0),
    )
    own = rng.choice(4, 40_000, p=source)
    laws = [tf.constant(np.tile(law, (len(own), 1))) for law in (source, target)]
    moved = _move(
        own, *laws, rng.random((len(own), 2)), tf.fill([len(own)], True), keeps_order=keeps_order
    ).numpy()
    assert stats.chisquare(np.bincount(moved), target * len(own)).pvalue > 1e-3
    if not keeps_order:
        assert np.mean(moved == own) == pytest.approx(np.minimum(source, target).sum(), abs=0.01)
    else:
        assert (moved[own == 0] == 0).all() and moved[own == 1].max() <= moved[own == 2].min()


def test_codes_are_the_same_in_training_and_in_the_graph():
    gains = np.where(RNG.random(ROWS) < 0.9, 0, RNG.exponential(1e4, ROWS))
    columns = {**COLUMNS, "gain": gains, "id": np.arange(ROWS).astype(str), "empty": np.full(ROWS, np.nan)}
    codings = {name: Coding.of_feature(name, as_column(name, x)) for name, x in columns.items()}
    coded = Coder(list(codings.values()))({name: tf.constant(x) for name, x in columns.items()})
    for name, coding in codings.items():
        np.testing.assert_array_equal(coded[name], coding.encode(as_column(name, columns[name])))
    assert len(np.unique(coded["gain"])) == 16 and not codings["id"].levels


@pytest.mark.long
def test_it_is_saved_and_exported_with_its_noise(model, tmp_path):
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        released(keras.saving.load_model(tmp_path / "model.keras")), released(model)
    )
    path = serving.export(model, tmp_path / "export", {**COLUMNS, "noise_seed": SEEDS})
    few = {name: x[7:1:-1] for name, x in {**COLUMNS, "noise_seed": SEEDS}.items()}
    np.testing.assert_array_equal(Loaded(path).predict(few)["features"], released(model)[7:1:-1])
    host_ops = json.loads((path / "assets.extra/model_card.json").read_text())["host_ops"]
    assert [op for op in host_ops or () if "string" not in op and "LookupTable" not in op] == []
    with (
        serving.Server(tmp_path / "export", port=0, rest_port=0) as server,
        pytest.raises(serving.ServingError, match="'sex' holds a value"),
    ):
        serving.Client(f"127.0.0.1:{server.port}", "export").predict({**few, "sex": ["M"] * 6})
    with pytest.raises(ValueError, match="unset"):
        released(model, noise_seed=0 * SEEDS)
    with pytest.raises(ValueError, match="'sex' must be text"):
        released(model, sex=SEX)


@pytest.mark.parametrize(
    ("columns", "private", "message"),
    [
        (COLUMNS, "gender", "must name some of the columns"),
        ({"sex": SEX}, "sex", "leave at least one"),
        (COLUMNS, "score", "at most 50 classes"),
        (COLUMNS, {"sex": OLD}, "must follow from its values"),
        ({"sex": SEX, "x": AGE[:9]}, "sex", "same number of rows"),
        ({"sex": SEX, "x": np.ones((ROWS, 2))}, "sex", "one number or text"),
    ],
)
def test_bad_columns_are_named(columns, private, message):
    with pytest.raises(ValueError, match=message):
        tiprdc.Transport.learn(columns, private)
