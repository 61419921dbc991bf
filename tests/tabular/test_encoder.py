import json
import zlib

import numpy as np
import pytest
from support import TESTS

from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular import Column, Encoder, Table, read_table


def numbers(values):
    return Table(len(values), {"x": Column.from_numbers(np.array(values, float))})


def encode(table, rows=None):
    encoder = Encoder.fit(table, table.columns, np.arange(rows or table.rows))
    return encoder, encoder.transform(table)


def test_heavy_tails_are_tamed_and_order_is_kept():
    values = np.sort(np.random.default_rng(0).pareto(0.7, 5000))
    scaled = encode(numbers(values))[1].numeric[:, 0]
    assert scaled.dtype == np.float32
    assert (scaled.mean(), scaled.std()) == pytest.approx((0, 1), abs=0.02)
    assert np.all(np.diff(scaled) >= 0) and np.subtract(*np.percentile(scaled, [75, 25])) > 0.5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values", [[5, 5, 9], [np.nan, np.nan, 1], [0, 1e-320, 1e308], [-1e308, 1e308, np.inf], [1, 2, np.nan]]
)
def test_numbers_are_finite_and_bounded(values):
    assert np.all(np.abs(encode(numbers(values), rows=2)[1].numeric) <= 6)


def test_missing_numbers_get_an_indicator():
    assert encode(numbers([1, np.nan, 3]))[1].numeric.tolist() == [[-1, 0], [0, 1], [1, 0]]


def test_only_training_rows_are_learned():
    one, other = (encode(numbers([1, 2, 4, last]), rows=3)[1].numeric[:3] for last in (1e9, np.nan))
    assert np.array_equal(one, other)


def test_times_a_second_apart_differ(read):
    _, features = encode(read("at,y\n2024-01-01 00:00:00,0\n2024-01-01 00:00:01,1\n"))
    assert features.numeric[:, 0].tolist() == [-1, 1]


def test_columns_share_one_table_and_reserve_a_row_each(read):
    encoder, features = encode(read("a,b\nu,u\nv,\nnew,new\n"), rows=2)
    assert (encoder.vocabulary_size, features.ids.dtype) == (5, np.int32)
    assert features.ids.tolist() == [[1, 4], [2, 3], [0, 3]]
    assert features.numeric.shape == (3, 0)


def test_another_file_is_matched_by_value(read):
    encoder, _ = encode(read("a,x\nu,1\nv,3\n"))
    features = encoder.transform(read("x,a\n,v\n,b\n"))
    assert (features.ids.tolist(), features.numeric.tolist()) == ([[2], [0]], [[0], [0]])
    with pytest.raises(InputError, match="`categorical`"):
        encoder.transform(read("a,x\n1,1\n"))


def test_large_vocabularies_use_a_fixed_hash():
    count = 2**16 + 2
    table = Table(count, {"id": Column.from_codes(np.arange(count), map(str, range(count)))})
    encoder, features = encode(table, rows=count - 1)
    assert encoder.vocabulary_size == 2**16 + 1
    assert features.ids[[123, -1], 0].tolist() == [1 + zlib.crc32(b"123") % 2**16, 0]


def test_an_encoder_survives_json(read):
    table = read("b,a,z,x\nu,v,1,5\nv,,,5\nnew,w,4,9\n")
    encoder, features = encode(table, rows=2)
    text = json.dumps(encoder.to_dict(), allow_nan=False, sort_keys=True)
    again = Encoder.from_dict(json.loads(text)).transform(table)
    assert np.array_equal(again.ids, features.ids) and np.array_equal(again.numeric, features.numeric)


def test_no_columns():
    table = numbers([1, 2])
    encoder = Encoder.fit(table, [], np.arange(2))
    features = encoder.transform(table)
    assert (features.numeric.shape, features.ids.shape, encoder.vocabulary_size) == ((2, 0), (2, 0), 0)


def test_a_stored_encoder_gives_what_it_gave():
    stored = json.loads((TESTS / "stored" / "encoder_format_1.json").read_text())
    features = Encoder.from_dict(stored["encoder"]).transform(
        read_table(TESTS / "stored" / "encoder_format_1.csv")
    )
    assert features.ids.tolist() == stored["ids"]
    np.testing.assert_allclose(features.numeric, stored["numeric"], rtol=1e-6)


def test_whole_numbers_that_repeat_are_codes_as_well_as_amounts(read):
    rows = (f"{i % 4 * 10**9 + 1},{i},{i % 4 / 3},{i % 2}\n" for i in range(40))
    table = read("a,unique,fraction,binary\n" + "".join(rows))
    encoder = Encoder.fit_batches([table], table.columns, codes=True)
    assert (list(encoder.vocabularies), list(encoder.scalers)) == (["a"], list(table.columns))
    later = read("a,unique,fraction,binary\n1000000001,0,0,0\n1000000002,0,0,0\n1.5,0,0,0\n,0,0,0\n")
    assert Encoder.from_dict(encoder.to_dict()).transform(later).ids[:, 0].tolist() == [2, 0, 0, 0]
