"""Rows reach the steps through the disk, in an order that both sides derive."""

import numpy as np
import pytest
import tensorflow as tf
from party_support import numbers_of

from tf_labelguard._base._errors import InputError
from tf_labelguard.parties import _protocol, _schedule, _spool
from tf_labelguard.parties._batches import Batches
from tf_labelguard.parties._data import Columns, spooled
from tf_labelguard.parties._ids import is_test
from tf_labelguard.tabular import InputSpec
from tf_labelguard.tabular._inputs import arrow_inputs

INPUTS = {"id": InputSpec("int64"), "word": InputSpec("string"), "items": InputSpec("int32", (3,))}
COLUMNS = Columns("id", INPUTS, "y", is_labelled=True)


def batch(ids):
    return {"id": ids, "y": ids % 3 == 0, "word": ids.astype(str), "items": np.stack([ids % 7, ids % 5], 1)}


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(_spool, "_PAGE_ROWS", 300)
    monkeypatch.setattr(_schedule, "_BLOCK_ROWS", 700)


def test_each_epoch_holds_every_training_row_once_with_its_own_values(tmp_path, small_pages):
    ids = np.random.default_rng(0).permutation(5000)
    plan = _protocol.Plan(order_seed=b"seed", epochs=2, batch_size=64)
    with spooled(map(batch, np.array_split(ids, 17)), COLUMNS, tmp_path, print) as spool:
        schedule = _schedule.BlockSchedule(plan, spool.ids)
        batches = Batches(spool, schedule, lambda rows: arrow_inputs(rows, INPUTS))
        train = [batches.train(step) for step in range(schedule.steps)]
        test = [batches.test(index) for index in range(schedule.test_batches)]
        assert not list(tmp_path.iterdir())
    assert len({schedule.train(step)[0] for step in range(schedule.steps)}) == 8
    for each in train + test:
        seen, expected = each.inputs["id"], batch(each.inputs["id"])
        assert 32 <= len(seen) <= 64
        np.testing.assert_equal(each.labels, expected["y"])
        np.testing.assert_equal(each.draw_ids, numbers_of(seen).view("<i8"))
        assert list(each.inputs["word"]) == list(expected["word"])
        np.testing.assert_equal(each.inputs["items"], np.pad(expected["items"], [(0, 0), (0, 1)]))
    first, second = np.split(np.concatenate([each.inputs["id"] for each in train]), 2)
    held_out = is_test(numbers_of(np.arange(5000)))
    assert sorted(first) == sorted(second) == list(np.flatnonzero(~held_out))
    assert list(first) != list(second)
    assert sorted(np.concatenate([each.inputs["id"] for each in test])) == list(np.flatnonzero(held_out))
    assert held_out.mean() == pytest.approx(0.2, abs=0.03)


def test_the_digests_follow_the_values_and_not_the_order_or_the_reader(tmp_path, small_pages):
    def digests(data, columns=COLUMNS):
        with spooled(data, columns, tmp_path, print) as spool:
            return spool.ids.digest, spool.features_digest, spool.labels_digest

    ids = np.arange(2000)
    whole, features = digests(batch(ids)), batch(ids[::-1])
    labels = features.pop("y")
    pairs = tf.data.Dataset.from_tensor_slices((features, labels)).batch(77)
    assert digests(pairs, Columns("id", INPUTS, is_labelled=True)) == whole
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
    with spooled(data, Columns("id", inputs), tmp_path, print) as spool:
        found = arrow_inputs(spool.features(numbers_of([b"\xff5", b"\xff3", b"\xff4"])), inputs)
    assert found["items"].tolist() == [[5, 5], [0, 0], [4, 0]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([batch(np.arange(9)), batch(np.arange(8, 20))], "repeated values"),
        ({**batch(np.arange(2)), "id": ["a", ""]}, "missing values"),
        ({**batch(np.arange(2)), "id": [0.5, 1]}, "no rounding"),
        ({**batch(np.arange(2)), "id": np.array([2**30, 1], "float32")}, "no rounding"),
        ({**batch(np.arange(2)), "y": [0, 2]}, "0 or 1"),
        ({**batch(np.arange(2)), "word": ["a"]}, "differ in their rows"),
        ({**batch(np.arange(2)), "items": np.ones((2, 4), int)}, "list of 4"),
        ({"id": [1], "y": [1]}, "no column 'word'"),
        ([{"id": 1, "y": 1, "word": "a", "items": [1]}], "Batch it first"),
        ([np.arange(3)], "must be a path, or batches"),
        (
            [batch(np.arange(2)), {**batch(np.arange(2, 4)), "word": [1, 2]}],
            "differ in their columns or types",
        ),
    ],
)
def test_bad_rows_are_named_before_any_training(tmp_path, data, message):
    with pytest.raises(InputError, match=message), spooled(data, COLUMNS, tmp_path, print):
        pass
