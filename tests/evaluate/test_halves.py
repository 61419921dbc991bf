"""From columns to halves: a stored encoding builds the same half, and an export feeds it as training does."""

import json

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

import tf_labelguard as lg
from tf_labelguard.evaluate._halves import Encoding
from tf_labelguard.tabular import Table

ROWS = Table.from_arrow(
    pa.table(
        {"shop": [2**24 + i % 3 for i in range(12)], "town": list("abc") * 4, "price": np.arange(12) / 7}
    )
)


def stored(encoding):
    return Encoding.from_dict(json.loads(json.dumps(encoding.to_dict())))


def test_an_export_encodes_a_request_as_training_does():
    encoding = stored(Encoding.for_partner([ROWS], list(ROWS.columns), ROWS.rows))
    half = encoding.half(lg.reference.WideAndDeep())
    front = encoding.front(half.names)
    assert encoding.categorical == ["town"]
    assert front.columns(ROWS.take([0]))["shop"].dtype == np.float64, "float32 would merge two shops"
    later = {"shop": [2**24 + 1, 2**24 + 0.5, 7, None], "town": ["b", "new", None, "a"]}
    later = Table.from_arrow(pa.table({**later, "price": pa.array([None] * 4, pa.string())}))
    served = front.layer({name: tf.constant(values) for name, values in front.columns(later).items()})
    trained = encoding.encode(later)
    assert trained["partner_ids"].tolist() == [[2, 6], [0, 4], [0, 4], [0, 5]]
    for name in half.names:
        np.testing.assert_allclose(served[name], trained[name], rtol=1e-6)


def test_a_head_takes_a_cut_from_each_partner_and_names_what_a_shadow_may_read():
    options = {"positive_rate": 0.1, "shadow_columns": ["price"]}
    encoding = stored(Encoding.for_head(lambda: [ROWS], ["town", "price"], ROWS.rows, **options))
    half = encoding.half(lg.reference.WideAndDeep(), partners=2)
    assert [x.name for x in half.model.inputs] == ["cut_0", "cut_1", "own_ids", "shadow_numbers"]
    assert half.shadow_inputs == ["shadow_numbers"] and encoding.front(half.shadow_inputs).names == ["price"]
    own = [encoding.encode(ROWS)[name] for name in half.names]
    logits = half.model([*np.zeros((2, ROWS.rows, 129), np.float32), *own])
    np.testing.assert_allclose(keras.ops.sigmoid(logits), 0.1, atol=0.03)
