import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import TESTS

from tf_labelguard import tiprdc
from tf_labelguard.cli import main
from tf_labelguard.tiprdc import TIPRDC, Recipe, baselines

RNG = np.random.default_rng(0)
U = np.stack([RNG.integers(2, size=3000), RNG.integers(3, size=3000)], 1)
X = np.hstack([2 * U + 0.3 * RNG.normal(size=U.shape), RNG.normal(size=(3000, 2))]).astype("f")
TASK = X[:, 2] > 0


def trained(budget, recipe, epochs=15):
    keras.utils.set_random_seed(0)
    model = TIPRDC(
        *tiprdc.for_tables(4, [2, 3], recipe=recipe, features=4), classes=[2, 3], budget=budget, recipe=recipe
    )
    model.compile()
    return model, model.fit(X, U, batch_size=100, epochs=epochs, verbose=0, validation_split=0.1).history


def best(z, labels):
    return max(tiprdc.judge(z[:2000], labels[:2000], z[2000:], labels[2000:]).values())


@pytest.mark.long
def test_the_default_recipe_hides_two_attributes_and_keeps_the_rest():
    model, _ = trained(0.75, Recipe(decay_steps=400))
    z = model.release()({"x": X, "noise_seed": np.arange(6000).reshape(-1, 2)})["features"].numpy()
    assert max(best(z, U[:, 0]), best(z, U[:, 1])) < 0.62
    assert best(z, TASK) > 0.9
    assert best(X, U[:, 1]) > 0.99, "an extractor that hides nothing must fail"
    assert best(0 * z, TASK) == 0.5, "and so must one that sends zeros"


@pytest.mark.long
def test_the_papers_recipe_pretrains_then_turns_on_its_adversary():
    _, logs = trained(0.9, Recipe.paper(pretrain_steps=4 * 27), epochs=10)
    assert logs["adversary_loss"][3] < 0.5 < 1.2 < max(logs["adversary_loss"][4:])
    _, logs = trained(0, Recipe.paper(pretrain_steps=0), epochs=5)
    assert logs["val_information"][-1] > -0.7  # An uninformed critic gives -2 log 2.


def test_the_judge_finds_what_a_linear_attacker_misses():
    labels = (X[:, 2] > 0) ^ (X[:, 3] > 0)
    aucs = tiprdc.judge(X[:2000], labels[:2000], X[2000:], labels[2000:])
    assert aucs["linear"] < 0.57 < 0.95 < min(aucs["neural"], aucs["trees"])


@pytest.mark.long
def test_a_saved_model_resumes_where_it_stopped(tmp_path):
    recipe = Recipe(adversary_steps=1, pretrain_steps=40, decay_steps=100)
    model, _ = trained(0.5, recipe, epochs=1)
    model.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, resumed):
        each.fit(X, U, batch_size=100, verbose=0, shuffle=False)
    assert resumed.extractor_optimizer.iterations == 57
    np.testing.assert_allclose(resumed.extractor(X), model.extractor(X), atol=1e-5)


@pytest.mark.parametrize(
    "kind",
    [
        "image map",
        "image vector",
        "image vector, rebuilt",
        "image map, rebuilt",
        "text states",
        "text vector",
        "text vector, rebuilt",
    ],
)
def test_the_ready_architectures_take_a_step(kind):
    features = 4 if "vector" in kind else None
    recipe = Recipe(adversary_steps=1) if "rebuilt" in kind else Recipe.paper()
    if "image" in kind:
        x, networks = (
            RNG.random((8, 9, 10, 1)),
            tiprdc.for_images((9, 10, 1), recipe=recipe, scale=0.03, features=features),
        )
    else:
        x, networks = (
            RNG.integers(9, size=(8, 3)),
            tiprdc.for_text(9, 3, recipe=recipe, scale=0.03, features=features),
        )
    model, before = TIPRDC(*networks, recipe=recipe), [part.get_weights()[-1] for part in networks]
    model.compile(run_eagerly=True)
    assert np.isfinite(model.train_on_batch(x, U[:8, 0])).all()
    assert all((part.get_weights()[-1] != old).any() for part, old in zip(networks, before, strict=True))


def test_bad_private_labels_are_named():
    model = TIPRDC(*tiprdc.for_tables(4))
    model.compile(run_eagerly=True)
    with pytest.raises(ValueError, match="class numbers"):
        model.train_on_batch(X, U[:, 1])
    with pytest.raises(ValueError, match="1 column"):
        model.train_on_batch(X, U)


@pytest.mark.long
def test_classes_from_1_are_refused_when_xla_is_asked_for():
    model = TIPRDC(*tiprdc.for_tables(4), recipe=Recipe(adversary_steps=1))
    with pytest.warns(UserWarning, match="jit_compile"):
        model.compile(jit_compile=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="class numbers"):
        model.fit(X, U[:, 0] + 1, verbose=0)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@pytest.mark.long
def test_the_baselines_trade_utility_for_privacy():
    keras.utils.set_random_seed(0)
    train, test = np.arange(2000), np.arange(2000, 3000)
    codes = baselines.encoder(X, train, features=4, epochs=5)
    assert baselines.reconstruction_error(codes, X, train, test, epochs=5) < 0.1
    assert np.std(baselines.noisy(X, deviation=2) - X) == pytest.approx(2, rel=0.03)
    for z in (baselines.dp(X, train), baselines.hybrid(codes, train, components=3)):
        assert best(z, U[:, 0]) < 0.75


@pytest.fixture
def staff(tmp_path):
    rows = (f"{'fm'[u[0]]},{x[0]:.2f},{x[2]:.2f},{int(y)}" for x, u, y in zip(X, U, TASK, strict=True))
    (tmp_path / "staff.csv").write_text("\n".join(["sex,height,skill,hired", *rows]))
    return ["extractor", "train", str(tmp_path / "staff.csv"), "--out", str(tmp_path / "out"), "--task=hired"]


@pytest.mark.long
def test_a_plain_leak_exports_nothing_by_default(staff, tmp_path, capsys):
    assert main([*staff, "--private=sex", "--lambda=0", "--steps=10"]) == 1
    assert "over the limit of 0.75, so nothing was exported" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["trade-off.svg"]


@pytest.mark.long
@pytest.mark.parametrize("refused", ["task", "collapsed"])
def test_an_extractor_that_hides_everything_is_not_published(refused, tmp_path, monkeypatch):
    clean = TIPRDC.clean_features
    if refused == "collapsed":
        monkeypatch.setattr(TIPRDC, "clean_features", lambda *given: 0 * clean(*given))
    data = {"x": X[:600], "sex": U[:600, 0], "twin": U[:600, 0]}
    options = {"embeddings": "x", "budgets": [0.8], "steps": 300 if refused == "task" else 1, "features": 4}
    with pytest.raises(tiprdc.NotPublished, match=refused) as error:
        tiprdc.train(data, tmp_path / "out", private="sex", task="twin", **options)
    assert error.value.result["refused"] == refused and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("cell", "flag", "message"),
    [
        ("I liked item {}", "--seed=0", "free text, which would be taken for categories. Name it in --text"),
        ("faces/{}.jpg", "--seed=0", "Name it in --image"),
        ("a{}", "--backbone=any", "--backbone needs --text or --image"),
    ],
)
def test_text_and_images_are_not_taken_for_categories(tmp_path, capsys, cell, flag, message):
    rows = (f"{cell.format(row)},{row % 2},{row // 2 % 2}" for row in range(300))
    (tmp_path / "t.csv").write_text("\n".join(["about,u,y", *rows]))
    assert (
        main(
            [
                "extractor",
                "train",
                str(tmp_path / "t.csv"),
                "--private=u",
                "--task=y",
                flag,
                f"--out={tmp_path}",
            ]
        )
        == 2
    )
    assert message in capsys.readouterr().err


@pytest.mark.long
def test_transport_passes_a_strict_limit_and_its_card_has_the_rival_and_the_repeats(staff, tmp_path, capsys):
    assert main([*staff, "--private=sex", "--recipe=transport", "--max-leak=0.6"]) == 0
    card = json.loads((tmp_path / "out/1/assets.extra/model_card.json").read_text())
    assert card["inputs"].keys() == {"sex", "height", "skill", "noise_seed"}
    assert card["attacker_auc"] < 0.6 < 0.97 < min(card["task_auc"], card["raw"]["attacker_auc"])
    assert (card["rival"]["columns"], card["rival"]["left_out"]) == (["skill"], ["height"])
    assert card["repeats"].keys() == {"edited_record", "two_versions", "several_records"}
    assert all(each["attacker_auc"] >= card["attacker_auc"] for each in card["repeats"].values())
    printed = capsys.readouterr().out
    assert "two versions" in printed and "of the task's AUC" in printed
    assert card["repeats"]["edited_record"]["column"] in ("skill", "height")


@pytest.mark.long
def test_the_card_shows_noise_that_an_edit_can_subtract(tmp_path, monkeypatch):
    """Under this much noise one release tells nothing, and the difference of two still does."""
    monkeypatch.setattr("tf_labelguard.tiprdc._release.noise_keys", lambda seeds, *_: seeds)
    monkeypatch.setattr(Recipe, "for_tables", lambda **_: Recipe(noise=9, adversary_steps=1))
    monkeypatch.setattr("tf_labelguard.tiprdc._trial.has_collapsed", lambda *_: False)
    data = {"height": X[:600, 0], "skill": X[:600, 2], "sex": U[:600, 0], "coin": U[600:1200, 0]}
    options = {"budgets": [0.0], "steps": 1, "features": 8, "max_leak": 1, "verbose": False}
    result = tiprdc.train(data, tmp_path, private="sex", task="coin", **options).result
    assert result["attacker_auc"] < 0.65 < 0.9 < result["repeats"]["edited_record"]["attacker_auc"]
    assert result["repeats"]["edited_record"]["column"] == "skill"


@pytest.mark.parametrize(
    ("private", "message"), [("sx", "'sex'"), ("hired", "both"), ("height", "--private-positive")]
)
def test_bad_columns_get_one_message(staff, capsys, private, message):
    assert main([*staff, "--private", private]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.timeout(2400)
def test_on_adult_the_export_hides_sex_and_keeps_income(data_dir, tmp_path):
    columns = "age,workclass,fnlwgt,education,education-num,marital-status,occupation,relationship,race,sex,"
    columns += "capital-gain,capital-loss,hours-per-week,native-country,income"
    flags = [
        f"--columns={columns}",
        "--private=sex",
        "--task=income",
        "--lambda=0.6",
        f"--json={tmp_path}/r.json",
    ]
    assert main(["extractor", "train", str(data_dir / "adult.data.gz"), f"--out={tmp_path}", *flags]) == 0
    result = json.loads((tmp_path / "r.json").read_text())
    assert result["attacker_auc"] <= 0.67 < 0.9 < result["raw"]["attacker_auc"]
    assert result["task_auc"] >= 0.85
    card = json.loads((tmp_path / "1/assets.extra/model_card.json").read_text())
    assert card["attacker_auc"] == result["attacker_auc"]
    assert not {"sex", "income"} & card["inputs"].keys()


@pytest.mark.long
def test_a_leak_that_was_allowed_is_exported_with_every_stored_field(staff, tmp_path):
    def fields(document):
        if isinstance(document, list) and document:
            return fields(document[0])
        if not isinstance(document, dict):
            return {()}
        return {(name, *rest) for name, value in document.items() for rest in fields(value)}

    flags = ["--private=sex", "--lambda=0", "--steps=10", "--max-leak=1", f"--json={tmp_path}/result.json"]
    assert main([*staff, *flags]) == 0
    stored, card = TESTS / "stored" / "extractor_format_1", "1/assets.extra/model_card.json"
    for old, new in (("result.json", "result.json"), (f"export/{card}", f"out/{card}")):
        was, written = json.loads((stored / old).read_text()), json.loads((tmp_path / new).read_text())
        assert written["format"] == was["format"] == 1
        assert {path for path in fields(was) if path[0] != "inputs"} <= fields(written)
