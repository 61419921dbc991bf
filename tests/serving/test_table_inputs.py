"""A raw value gives the same feature from a file and from a request."""

import csv
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf
from exports import people

from tf_labelguard.serving._table_inputs import TableInputs
from tf_labelguard.tabular import Column, Encoder, Table, raw_columns, read_table


def both_ways(table, request):
    encoder = Encoder.fit(table, list(request), np.arange(table.rows))
    ids, numeric = TableInputs(encoder)({name: tf.constant(x) for name, x in request.items()})
    np.testing.assert_array_equal(ids, encoder.transform(table).ids)
    np.testing.assert_allclose(numeric, encoder.transform(table).numeric, atol=1e-6)
    return ids.numpy()


def test_columns_of_every_kind():
    table = people()
    both_ways(table, raw_columns(table, list(table.columns), np.arange(300)))


def test_every_spelling_of_a_category(tmp_path):
    words = ["Åre", "São Tomé", "Việt", "한국", "Ω", "plain"]
    spellings = [unicodedata.normalize(form, word) for word in words for form in ("NFC", "NFD")]
    spellings += ["\u212bre", "Sa\u0303o Tomé", "Viê\u0323t", "Vie\u0302\u0323t", "하\u11ab국", "\u2126"]
    texts = [
        left + word + right
        for word in spellings
        for left, right in (("", ""), (" ", "\xa0"), ("\u202f", "\t"))
    ]
    texts += ["12", "12.0", " 12.00 ", "12.5", "", "NA", " ? "]
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["town", "y"], *([text, 1] for text in texts)])
    ids = both_ways(read_table(tmp_path / "t.csv"), {"town": texts})
    assert len(np.unique(ids)) == len(words) + 3


def test_parquet_ids_that_a_null_made_floats(tmp_path):
    pq.write_table(pa.table({"user_id": [1.0, None, 20.0, 1.0], "y": [0, 1, 0, 1]}), tmp_path / "t.parquet")
    ids = both_ways(read_table(tmp_path / "t.parquet"), {"user_id": ["1", "", "20", "1.0"]})
    assert ids.ravel().tolist() == [1, 0, 2, 1]


def test_bytes_that_are_not_text_count_as_unseen():
    table = Table(2, {"town": Column.from_codes(np.array([0, -1]), ["Åre"])})
    both_ways(table, {"town": ["Åre".encode(), "Åre".encode("latin-1")]})


def test_extreme_numbers():
    values = np.array([1e308, -1e308, np.inf, np.nan, 1e-320, 3])
    both_ways(Table(6, {"x": Column.from_numbers(values)}), {"x": values})
    both_ways(Table(2, {"x": Column.from_numbers(np.array([1e200, 1e308]))}), {"x": np.array([1e200, 1e308])})
