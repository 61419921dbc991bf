import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular import InputSpec, Table, model_inputs, read_table
from tf_labelguard.tabular._read import open_table


@pytest.fixture(params=["table", "stream"])
def feed(request, tmp_path):
    """Saves one column, as CSV if it is given as text, and feeds it to an input."""

    def feed(values, dtype, shape=(), name="x"):
        path, inputs = tmp_path / "table", {name: InputSpec(dtype, shape)}
        if isinstance(values, str):
            path.write_text(f"y,{name}\n" + "".join(f"0,{value}\n" for value in values.split("|")))
        else:
            pq.write_table(pa.table({name: values}), path)
        if request.param == "table":
            return model_inputs(read_table(path, inputs=inputs), inputs)[name]
        with open_table(path, inputs=inputs) as source:
            return model_inputs(Table.from_arrow(next(source.batches([name]))), inputs)[name]

    return feed


FITS = {
    "long integers": ([2**62 + 1, -3], "int64", (), [2**62 + 1, -3]),
    "nanoseconds": ([2**60 + 1], "int64", (), [2**60 + 1], "time"),
    "IDs": ("7.0|012", "int32", (1,), [[7], [12]], "user_id"),
    "IDs as floats": ("7|", "float32", (), [7, np.nan], "user_id"),
    "booleans": ([True, False], "float32", (), [1, 0]),
    "words for booleans": ("True|false", "bool", (), [True, False]),
    "amounts": ('"$1,200"|3', "int64", (), [1200, 3]),
    "dates": ([datetime.date(1970, 1, 2)], "float64", (), [86400]),
    "text as written": ("NA| 007|1.50|", "string", (), ["NA", "007", "1.50", ""]),
    "numbers as text": ([7.0, None, 0.5], "string", (1,), [["7"], [""], ["0.5"]]),
    "lists": ([[2**62 + 1], None, [2, 3]], "int64", (3,), [[2**62 + 1, 0, 0], [0, 0, 0], [2, 3, 0]]),
    "lists of any length": ([["a", "b"], []], "string", (None,), [["a", "b"], ["", ""]]),
    "lists of floats as text": ([[1e15, 0.5]], "string", (2,), [["1000000000000000", "0.5"]]),
    "lists of lists": ([[[1], [2, 3]], [[4]]], "float32", (2, 2), [[[1, 0], [2, 3]], [[4, 0], [0, 0]]]),
    "lists in text": ('"[1, 2]"|[]|', "int32", (None,), [[1, 2], [0, 0], [0, 0]]),
}


@pytest.mark.parametrize("case", FITS)
def test_a_column_comes_in_its_inputs_type_and_shape(feed, case):
    values, dtype, shape, expected, *name = FITS[case]
    expected = np.array(expected, object if dtype == "string" else dtype)
    np.testing.assert_array_equal(feed(values, dtype, shape, *name), expected, strict=True)


@pytest.mark.parametrize(
    ("values", "dtype", "shape", "message"),
    [
        ([1, None], "int64", (), "missing values"),
        ([1.5], "int64", (), "fractions"),
        ([2**31], "int32", (), "range"),
        ([2**62], "int32", (), "range"),
        ([1e300], "float32", (), "range"),
        (["a"], "float32", (), "text"),
        ([[1, 2, 3]], "int64", (2,), "list of 3 values"),
        ([[1]], "int64", (), "holds lists"),
        ([1], "int64", (4,), "one value a row"),
        ([{"a": 1}], "int64", (), "records"),
    ],
)
def test_what_does_not_fit_is_refused(feed, values, dtype, shape, message):
    with pytest.raises(InputError, match=f"'x' .*{message}"):
        feed(values, dtype, shape)


def test_rows_and_names(tmp_path):
    pq.write_table(pa.table({"tags": [[1], [2, 3], [4]], "site": ["a", "b", "c"]}), tmp_path / "t")
    table, inputs = (
        read_table(tmp_path / "t"),
        {"tags": InputSpec("int64", (2,)), "site": InputSpec("string")},
    )
    rows = np.array([2, 1])
    for fed in (model_inputs(table, inputs, rows), model_inputs(table.take(rows), inputs)):
        assert {name: x.tolist() for name, x in fed.items()} == {"tags": [[4, 0], [2, 3]], "site": ["c", "b"]}
    assert "reads the lists in 'tags'" in table.notes[-1]
    with pytest.raises(InputError, match="holds lists"):
        table.require("tags", "`partner`")
    with pytest.raises(InputError, match="Did you mean 'site'"):
        model_inputs(table, {"Site": InputSpec("string")})
