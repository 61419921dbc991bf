"""Rows reach the steps through the disk, in an order that both sides derive."""

import contextlib
import resource

import numpy as np
import pytest
import tensorflow as tf
from party_support import numbers_of

from tf_labelguard._base._errors import InputError
from tf_labelguard.parties.rows import _schedule, _spool
from tf_labelguard.parties.rows._ids import is_test, is_validation
from tf_labelguard.parties.rows._reading import Columns, Files, read_rows
from tf_labelguard.parties.rows._schedule import Batches, Use
from tf_labelguard.parties.wire import _protocol
from tf_labelguard.tabular import InputSpec, model_inputs

INPUTS = {"id": InputSpec("int64"), "word": InputSpec("string"), "items": InputSpec("int32", (3,))}
COLUMNS = Columns(ids="id", inputs=INPUTS, label="y", is_labelled=True)


def spooled(data, columns, folder):
    return contextlib.closing(read_rows(data, columns, folder))


def batch(ids):
    return {"id": ids, "y": ids % 3 == 0, "word": ids.astype(str), "items": np.stack([ids % 7, ids % 5], 1)}


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(_spool, "_PAGE_ROWS", 300)
    monkeypatch.setattr(_schedule, "_BLOCK_ROWS", 700)


@pytest.mark.parametrize("validates", [False, True])
def test_each_epoch_holds_every_row_once_with_its_own_values(tmp_path, small_pages, validates):
    ids = np.random.default_rng(0).permutation(5000)
    plan = _protocol.Plan(order_seed=b"seed", epochs=2, batch_size=64, validates=validates)
    with spooled(map(batch, np.array_split(ids, 17)), COLUMNS, tmp_path) as spool:
        schedule = _schedule.Schedule(plan, spool.ids)
        batches = Batches(spool, schedule, lambda rows: model_inputs(rows, INPUTS))
        steps = [batches.of_step(step) for step in range(schedule.steps)]
        assert [path.name for path in tmp_path.iterdir()] == [".lock"]
    assert len({schedule.batch(step)[1] for step in range(schedule.steps)}) == 8
    for each in steps:
        seen, expected = each.inputs["id"], batch(each.inputs["id"])
        assert 32 <= len(seen) <= 64
        np.testing.assert_equal(each.labels[:, 0], expected["y"])
        np.testing.assert_equal(each.numbers, numbers_of(seen))
        assert list(each.inputs["word"]) == list(expected["word"])
        np.testing.assert_equal(each.inputs["items"], np.pad(expected["items"], [(0, 0), (0, 1)]))
    used = {use: [row for each in steps if each.use is use for row in each.inputs["id"]] for use in Use}
    first, second = np.split(np.array(used[Use.TRAINING]), 2)
    tested, validated = is_test(numbers := numbers_of(np.arange(5000))), is_validation(numbers) & validates
    assert sorted(first) == sorted(second) == list(np.flatnonzero(~tested & ~validated))
    assert list(first) != list(second)
    assert sorted(used[Use.TEST]) == list(np.flatnonzero(tested))
    assert sorted(used[Use.VALIDATION]) == list(np.flatnonzero(validated).repeat(2))
    assert (tested.mean(), validated.mean()) == pytest.approx((0.2, 0.1 * validates), abs=0.03)


def test_an_id_is_the_same_in_any_spelling_and_from_any_reader(tmp_path):
    (tmp_path / "rows.csv").write_text("id\n7 \n8.0\n")
    sources = Files(tmp_path / "rows.csv"), *({"id": ids} for ids in ([7, 8], [[7.0], [8.0]], ["7 ", " 8.0"]))
    for source in sources:
        with spooled(source, Columns(ids="id", inputs={}), tmp_path) as spool:
            assert sorted(spool.ids.read(0, 2)) == sorted(numbers_of([7, 8]))


def test_the_digests_follow_the_values_and_not_the_order_or_the_reader(tmp_path, small_pages):
    def digests(data, columns=COLUMNS):
        with spooled(data, columns, tmp_path) as spool:
            return spool.ids.digest, spool.features_digest, spool.labels_digest

    ids = np.arange(2000)
    whole, features = digests(batch(ids)), batch(ids[::-1])
    labels = features.pop("y")
    pairs = tf.data.Dataset.from_tensor_slices((features, labels)).batch(77)
    assert digests(pairs, Columns(ids="id", inputs=INPUTS, is_labelled=True)) == whole
    for place, name, values in ((1, "word", (ids // 2).astype(str)), (2, "y", ids % 2)):
        changed = digests({**batch(ids), name: values})
        assert [new != old for new, old in zip(changed, whole, strict=True)] == [i == place for i in range(3)]


def test_tfrecords_with_lists_of_any_length(tmp_path):
    with tf.io.TFRecordWriter(path := str(tmp_path / "rows.tfrecord")) as writer:
        for row in range(10):
            example = tf.train.Example()
            example.features.feature["id"].bytes_list.value.append(b"\xff%d" % row)
            example.features.feature["items"].int64_list.value.extend([row] * (row % 3))
            writer.write(example.SerializeToString())
    schema = {"id": tf.io.FixedLenFeature([], tf.string), "items": tf.io.VarLenFeature(tf.int64)}
    data = tf.data.TFRecordDataset(path).batch(4).map(lambda records: tf.io.parse_example(records, schema))
    inputs = {"items": InputSpec("int64", (None,))}
    with spooled(data, Columns(ids="id", inputs=inputs), tmp_path) as spool:
        found = model_inputs(spool.features(np.sort(numbers_of([b"\xff5", b"\xff3", b"\xff4"]))), inputs)
    assert sorted(found["items"].tolist()) == [[0, 0], [4, 0], [5, 5]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([batch(np.arange(9)), batch(np.arange(8, 20))], "repeated values"),
        ({**batch(np.arange(2)), "id": ["a", " "]}, "missing values"),
        ({**batch(np.arange(2)), "id": [0.5, 1]}, "no rounding"),
        ({**batch(np.arange(2)), "id": np.array([2**30, 1], "float32")}, "no rounding"),
        ({**batch(np.arange(2)), "y": [0, 2]}, "0 or 1"),
        ({**batch(np.arange(2)), "word": ["a"]}, "differ in their rows"),
        ({"id": [1], "y": [1]}, "'word'"),
        ([{"id": 1, "y": 1, "word": "a", "items": [1]}], "Batch it first"),
        ([np.arange(3)], "must be a path, or batches"),
        (
            [batch(np.arange(2)), {**batch(np.arange(2, 4)), "word": [1, 2]}],
            "differ in their columns or types",
        ),
    ],
)
def test_bad_rows_are_named_before_any_training(tmp_path, data, message):
    with pytest.raises(InputError, match=message), spooled(data, COLUMNS, tmp_path):
        pass


@pytest.mark.parametrize("room", [100, 50_000])
def test_a_disk_that_fills_while_rows_are_sorted_is_named(tmp_path, room):
    limits, data = resource.getrlimit(resource.RLIMIT_FSIZE), batch(np.arange(5000))
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(InputError, match="Free ") as error, spooled(data, COLUMNS, tmp_path):
            pass
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(tmp_path) in str(error.value)
