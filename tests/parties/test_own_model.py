"""Users' models over the network, and the commands on real files."""

import inspect
import json
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from party_support import WIDTH, Active, Partner, command, id_set, numbers_of, reports, rows, run_both
from support import TESTS, run_python

import tf_labelguard as lg
from tf_labelguard._base._errors import InputError
from tf_labelguard.cli import main
from tf_labelguard.parties.rows._schedule import Schedule
from tf_labelguard.parties.wire import _protocol


def sequence_model():
    """The cut is a masked sequence of any length, and a wide logit."""
    keras.utils.set_random_seed(0)
    items, word = (
        keras.Input([None], dtype="int32", name="items"),
        keras.Input([], dtype="string", name="word"),
    )
    price = keras.Input([1], name="price")
    sequence = keras.layers.Embedding(9, 3, mask_zero=True, name="sequence")(items)
    wide = keras.layers.Embedding(3, 1, name="wide")(keras.layers.StringLookup(vocabulary=["a", "b"])(word))
    pooled = keras.layers.GlobalAveragePooling1D()(sequence)
    logit = keras.layers.Dense(1)(keras.layers.Concatenate()([pooled, price])) + wide
    return keras.Model({"items": items, "word": word, "price": price}, logit)


@pytest.mark.long
def test_an_unguarded_split_is_the_users_own_model_and_is_served_as_it(tmp_path):
    data, rng = rows(), np.random.default_rng(0)
    items = rng.integers(1, 9, (640, 4)) * (np.arange(4) < rng.integers(1, 5, (640, 1)))
    features = {
        "items": items,
        "word": rng.choice(["a", "b"], 640).astype(object),
        "price": data["x"][:, None],
    }
    theirs = {"id": data["id"], "items": items, "word": features["word"]}
    ours = {"id": data["id"], "price": data["x"], "y": data["y"]}

    alone = sequence_model()
    active_side, passive_side = (
        lg.protect(sequence_model(), cut=["sequence", "wide"], guard="none") for _ in "ap"
    )
    active_side.compile(keras.optimizers.SGD(0.5), keras.losses.BinaryCrossentropy(from_logits=True))
    with Active(tmp_path / "active", ours, active_side, guard=None, seed=0) as active:
        active.connect(
            tmp_path / "passive", theirs, passive_side.partner, optimizer=keras.optimizers.SGD(0.5)
        )
        result = active.result()

    alone.compile(keras.optimizers.SGD(0.5), keras.losses.BinaryCrossentropy(from_logits=True))
    order = np.argsort(numbers := numbers_of(data["id"]))
    plan = _protocol.Plan(order_seed=bytes(16), epochs=1, batch_size=128)
    schedule = Schedule(plan, id_set(*[numbers[order]]))
    for step in range(schedule.training_steps):
        batch = order[schedule.batch(step)[2]]
        alone.train_on_batch({name: values[batch] for name, values in features.items()}, data["y"][batch])

    request = {name: values[:5] for name, values in features.items()}
    request["items"] = np.pad(request["items"], [(0, 0), (0, 3)])
    expected = keras.ops.sigmoid(alone.predict_on_batch(request))[:, 0]
    lg.serving.export(passive_side.partner, tmp_path / "other", request, run="0123456789abcdef")
    with (
        lg.serving.Server(tmp_path / "passive/model", port=0, rest_port=0) as platform,
        lg.serving.Server(tmp_path / "other", port=0, rest_port=0) as other,
        lg.serving.Server(tmp_path / "active/model", port=0, rest_port=0) as advertiser,
    ):
        partner, stale, head = (
            lg.serving.Client(f"127.0.0.1:{server.port}", server.name)
            for server in (platform, other, advertiser)
        )
        assert partner.run() == head.run() == result["run"]
        np.testing.assert_allclose(lg.parties.score(partner, head, request), expected, atol=1e-5)
        with pytest.raises(lg.serving.ServingError, match="of run"):
            lg.parties.score(stale, head, request)
    assert np.abs(expected - keras.ops.sigmoid(sequence_model().predict_on_batch(request))[:, 0]).min() > 0.01


@pytest.mark.long
def test_a_split_model_brings_its_guard_and_looks_are_charged(tmp_path, no_exports):
    class Head(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.dense = keras.layers.Dense(1)

        def call(self, cut):
            return self.dense(cut[:, :-1]) + cut[:, -1:]

    def day(looks):
        partner = keras.Sequential([keras.Input([1], name="x"), keras.layers.Dense(WIDTH)])
        model = lg.SplitModel(partner, Head(), ids="id", key_file=tmp_path / "own.key", max_epsilon=2)
        data = {**rows(), "looks": looks}
        with Active(tmp_path, data, model, guard=None, looks="looks") as active:
            return reports(Partner(active).finish()), active.result()["privacy"]["epsilon"]

    is_old = np.arange(640) < 320
    (first, epsilon), (second, later_epsilon) = day(np.zeros(640, int)), day(is_old.astype(int))
    assert (epsilon, later_epsilon) == (1, 2)
    changed = [each for each in first if first[each] != second[each]]
    assert len(changed) > 40
    assert is_old[changed].all()
    assert not (tmp_path / "state/labels.key").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guard": "isotropic"}, "not secret"),
        ({"shadow_inputs": ["x"]}, "own inputs are none"),
        ({"label": "id"}, "cannot also be the ID"),
        ({"peer": "passive"}, "names a certificate"),
        ({"looks": "x"}, "guard with a proof"),
        (
            {"model": keras.Sequential([keras.Input([4]), keras.layers.Dense(1, "sigmoid")])},
            "gives a probability",
        ),
        ({"data": rows(99)}, "at least 100 rows"),
        ({"max_epsilon": 2}, "no use for `max_epsilon`"),
        ({"users": "x"}, "guard with a proof"),
        ({"guard": "label-dp", "users": "nobody"}, "`users`.*nobody"),
        ({"guard": "label-dp", "users": "id", "match": "partner"}, "only for the rows"),
        ({"weight": "x"}, "sample_weights=public"),
        ({"passes": 2, "epochs": 3}, "at least as many"),
        ({"partners": 2}, "only 1 inputs"),
    ],
)
def test_bad_arguments_are_refused_before_anyone_connects(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        Active(tmp_path, **options).__enter__()


@pytest.mark.long
def test_the_label_side_may_run_on_several_replicas(tmp_path):
    code = f"""
import keras, numpy as np, tensorflow as tf
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2)
from party_support import Active, Partner, small_head
import shutil
with Active({str(tmp_path)!r} + "/0", guard="label-dp:1"):  # Both get this key.
    shutil.copytree({str(tmp_path)!r} + "/0", {str(tmp_path)!r} + "/1")
found, mirrored = [], tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
for index, strategy in enumerate([tf.distribute.get_strategy(), mirrored]):
    for resumed in (False, True):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            head = small_head()
        with Active({str(tmp_path)!r} + f"/{{index}}", model=head, guard="label-dp:1", seed=0) as active:
            partner = Partner(active)
            if resumed:
                found.append(np.array(list(partner.finish().values())))
                active.result()
            else:
                partner.step(0)
print(np.abs(found[0] - found[1]).max() / np.abs(found[0]).max())"""
    assert float(run_python(code, PYTHONPATH=f"{TESTS}:{TESTS.parent}").split()[-1]) < 1e-4


@pytest.mark.long
def test_the_commands_on_folders_of_parts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng, ids = np.random.default_rng(0), np.arange(3000)
    site = rng.integers(4, size=len(ids))
    bought = rng.random(len(ids)) < np.where(site == 0, 0.8, 0.05)
    sides = {
        "passive": pa.table({"id": ids.astype(float), "site": [f"s{each}" for each in site]}),
        "active": pa.table(
            {"id": ids, "y": bought, "paid": bought * 9.5, "town": rng.choice(["Ulm", "Rome"], len(ids))}
        ),
    }
    for side, table in sides.items():
        for part in range(2):
            Path(f"{side}.csv/day={part}").mkdir(parents=True)
            pq.write_table(table.slice(1500 * part, 1500), f"{side}.csv/day={part}/part.parquet")
    assert run_both(["--label=y", "--shadow-inputs=town", "--epochs=4", "--batch-size=128"]) == (0, 0)

    printed, result = capsys.readouterr(), json.loads(Path("active.json").read_text())
    assert "'paid' gives the label away" in printed.err
    assert "Epsilon spent: 1." in printed.out
    assert result["privacy"] == result["runs"][0]["privacy"]
    assert (result["rows_matched"], result["privacy"]["inputs"][1:]) == (3000, ["town"])
    assert result["runs"][0]["test_auc"] > 0.97
    assert 0.75 < result["runs"][0]["shareable_auc"] < 0.95  # It has the partner's site, and not `paid`.
    served, shared = (
        json.loads(Path(result[name], "assets.extra/model_card.json").read_text())
        for name in ("export", "shareable_export")
    )
    assert served["privacy"] == result["privacy"]
    assert (set(shared["inputs"]), shared["privacy"]["positive_rate"]) == (
        {"partner_embedding", "town"},
        None,
    )

    assert main(command("active", "127.0.0.1:0", "--label=y", "--match=partner", "--shadow-inputs=town")) == 2
    assert "With --match partner" in capsys.readouterr().err


@pytest.mark.long
def test_the_commands_export_text_columns_when_keras_turns_xla_on(tmp_path):
    code = f"""
import os, tensorflow as tf
real, card = tf.config.list_physical_devices, tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
tf.config.list_physical_devices = lambda kind=None: [*real(kind), *([card] if kind in (None, "GPU") else [])]
tf.config.get_visible_devices = tf.config.list_physical_devices
from party_support import run_both
os.chdir({str(tmp_path)!r})
print(*run_both(["--label=y", "--epochs=1"]))"""
    (tmp_path / "active.csv").write_text(
        "id,town,y\n" + "".join(f"o{i},t{i % 3},{i % 2}\n" for i in range(200))
    )
    (tmp_path / "passive.csv").write_text("id,site\n" + "".join(f"o{i},s{i % 5}\n" for i in range(200)))
    assert run_python(code, PYTHONPATH=f"{TESTS}:{TESTS.parent}").split()[-2:] == ["0", "0"]
    assert len(list(tmp_path.glob("*/*/1/saved_model.pb"))) == 3


@pytest.mark.long
def test_split_models_on_both_sides_may_have_a_subclassed_partner(tmp_path):
    class Tower(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(WIDTH)

        def call(self, features):
            return {"deep": self.dense(features["x"]), "wide": features["x"]}

    class Head(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1)

        def call(self, cut):
            return self.dense(cut["deep"]) + cut["wide"]

    ours, theirs = (lg.SplitModel(Tower(), Head(), guard="max-norm") for _ in "ap")
    for model in (ours, theirs):
        model({"x": np.ones((2, 1), "float32")})
    before = theirs.partner.get_weights()
    with Active(tmp_path / "active", model=ours, guard=None) as active:
        assert active.connect(tmp_path / "passive", model=theirs)["run"] == active.result()["run"]
    assert not np.array_equal(theirs.partner.get_weights()[0], before[0])
    assert len(list(tmp_path.glob("*/model/1/saved_model.pb"))) == 2


def test_the_keywords_show_in_the_signatures():
    serve, connect = (inspect.signature(side).parameters for side in (lg.parties.serve, lg.parties.connect))
    assert inspect.signature(inspect.unwrap(lg.parties.serve)).parameters == serve  # As the reference has it.
    assert list(serve)[:2] == list(connect)[:2] == ["model", "data"]
    assert (serve["out"].default, connect["out"].default) == ("labelguard-active", "labelguard-passive")
    assert (serve["epochs"].default, serve["epochs"].kind) == (6, inspect.Parameter.KEYWORD_ONLY)
    assert all(name in lg.parties.serve.__doc__ for name in serve)
    assert all(name in lg.parties.connect.__doc__ for name in connect)
