import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular import Encoder, Table, binary_labels, read_table
from tf_labelguard.tabular._read import open_table

NAMES = ["user_id", "price", "at", "code", "empty"]


@pytest.fixture
def path(tmp_path):
    rows = (
        f"{i % 37 or ''},{i % 11 / 3 or 'inf'},2024-01-{i % 28 + 1},{i or '007'},,{i // 100}\n"
        for i in range(500)
    )
    (tmp_path / "log.csv").write_text(",".join([*NAMES, "stars\n"]) + "".join(rows))
    return tmp_path / "log.csv"


def test_batches_give_the_features_and_labels_of_the_whole_table(path):
    table = read_table(path)
    expected = Encoder.fit(table, NAMES, np.arange(table.rows)).transform(table)
    with open_table(path) as source:
        assert source.kinds == {name: column.kind for name, column in table.columns.items()}
        batches, labels = list(source.batches(list(source.kinds), rows=64)), source.labeller("stars", ">=3")
        encoder = Encoder.fit_batches(map(Table.from_arrow, batches), NAMES)
    encoded = [encoder.transform(Table.from_arrow(batch)) for batch in batches]
    assert len(batches) == 8
    np.testing.assert_array_equal(np.concatenate([part.ids for part in encoded]), expected.ids)
    np.testing.assert_array_equal(np.concatenate([part.numeric for part in encoded]), expected.numeric)
    np.testing.assert_array_equal(
        np.concatenate([labels(batch) for batch in batches]),
        binary_labels(table, "stars", ">=3").values,
        strict=True,
    )


def test_past_its_limits_the_encoder_keeps_the_commonest_values_and_an_even_sample(monkeypatch):
    monkeypatch.setattr("tf_labelguard.tabular._encoder._MOST_LEVELS", 50)
    monkeypatch.setattr("tf_labelguard.tabular._encoder._MOST_NUMBERS", 100)
    words = [f"rare{i}" if i % 2 else f"common{i % 10}" for i in range(5000)]
    rows = pa.table({"word": words, "n": [None if i == 4321 else i for i in range(5000)]})
    encoder = Encoder.fit_batches(map(Table.from_arrow, rows.to_batches(70)), ["word", "n"], most_levels=50)
    known = encoder.vocabularies["word"].rows
    assert len(known) == 50 and {f"common{i}" for i in range(0, 10, 2)} < known.keys()
    assert encoder.scalers["n"].centre == pytest.approx(2500, abs=64) and encoder.scalers["n"].flags_missing


@pytest.mark.parametrize(
    ("values", "positive", "expected"),
    [("1 1", None, [1, 1]), ("no", None, [0]), ("3 9", ">0", [1, 1]), ("sale", "sale", [1]), ("", None, [])],
)
def test_a_log_of_conversions_may_hold_one_class(path, values, positive, expected):
    path.write_text("id,y\n" + "".join(f"a{i},{value}\n" for i, value in enumerate(values.split())))
    with open_table(path) as source:
        labels = source.labeller("y", positive, one_class=True)
        assert [label for batch in source.batches(["y"]) for label in labels(batch)] == expected
        if expected:
            with pytest.raises(InputError, match=r"only one value|every row"):
                source.labeller("y", positive)


def test_a_missing_label_is_refused(path):
    with open_table(path) as source, pytest.raises(InputError, match="missing in 14 of 500 rows"):
        source.labeller("user_id", "1")


def test_damage_that_shows_in_mid_stream_is_named(tmp_path):
    path = tmp_path / "log.parquet"
    pq.write_table(pa.table({"word": [f"w{i}" for i in range(200_000)]}), path, row_group_size=10_000)
    with open_table(path) as source:
        with path.open("r+b") as file:
            file.seek(pq.read_metadata(path).row_group(19).column(0).dictionary_page_offset)
            file.write(b"\xff" * 100)
        with pytest.raises(InputError, match="damaged Parquet"):
            list(source.batches(["word"]))
