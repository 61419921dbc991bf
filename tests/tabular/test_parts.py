import datetime
import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular import raw_columns, read_table


@pytest.fixture
def log(tmp_path):
    """Writes parts by name: text as it is, and a dict as Parquet."""

    def write(parts):
        for name, content in parts.items():
            path = tmp_path / "log[1]" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, dict):
                pq.write_table(pa.table(content), path)
            else:
                path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "log[1]"

    return write


def contents(table):
    raw = raw_columns(table, list(table.columns), np.arange(table.rows))
    return {name: [None if x != x else x for x in values.tolist()] for name, values in raw.items()}


PARTS = {
    "parquet": [{"x": [1, 2], "y": [0, 1]}, {"y": [1], "x": [3.5]}, {"x": pa.nulls(1), "y": [0]}],
    "text": ["x,y\n1,0\n2,1\n", gzip.compress(b"Title\n\ny,x\r\n1,3.5"), "x,y\n,0\n"],
}


@pytest.mark.parametrize("form", PARTS)
def test_a_folder_is_one_table_with_its_partitions_as_columns(log, form):
    names = ["day=1970-01-02/site=it's%2Fa/part-9", "day=1970-01-02/site=it's%2Fa/part-10"]
    names.append("day=1970-01-03/site=__HIVE_DEFAULT_PARTITION__/part-0")
    markers = {"_SUCCESS": "", ".part-9.crc": b"\0", "_temporary/0/part": "z\n1\n", "empty": ""}
    table = read_table(log(dict(zip(names, PARTS[form], strict=True)) | markers))
    assert contents(table) == {
        "x": [1, 2, 3.5, None],
        "y": [0, 1, 1, 0],
        "day": [86400, 86400, 86400, 2 * 86400],
        "site": ["it's/a"] * 3 + [""],
    }
    assert "Read 3 part(s), and skipped 1 empty one(s)." in table.notes


def test_a_glob_chooses_files_or_folders(log, monkeypatch):
    monkeypatch.chdir(
        log({f"all/day={day}/p.csv": f"x,y\n{day}0,1\n" for day in (1, 2, 3)} | {"all/_SUCCESS": "ok"})
    )
    assert contents(read_table("all/day=[23]")) == {"x": [20, 30], "y": [1, 1], "day": [2, 3]}
    for pattern in ("all/*", "all/*/*.csv", "**/*.csv", "all/**"):
        assert contents(read_table(pattern))["day"] == [1, 2, 3]
    assert list(read_table("all/day=1").columns) == ["x", "y"]


def test_a_column_in_the_file_wins_over_its_partition(log):
    assert contents(read_table(log({"day=1/p": {"day": [5], "y": [1]}}))) == {"day": [5], "y": [1]}


def test_parts_may_differ_in_width_or_have_no_values(log):
    first = {"user_id": pa.array([1], pa.int32()), "at": [datetime.date(1970, 1, 2)], "tags": [["a"]]}
    second = {"user_id": [2.0, None], "at": pa.nulls(2), "tags": [[], []]}
    table = read_table(log({"a": first, "b": second, "c": pa.table(first).slice(0, 0).to_pydict()}))
    assert contents(table) == {"user_id": ["1", "2", ""], "at": [86400, None, None]}
    assert table.lists["tags"].to_pylist() == [["a"], [], []]


def test_parts_come_in_one_order_at_every_reading(log):
    parts = {"a": {"x": pa.array([1], pa.int32()), "y": [1]}, "b": {"x": [2.0, 3.0], "y": [2, 3]}}
    path = log({**parts, "c": {"x": [], "y": []}})
    for _ in range(40):
        assert contents(read_table(path)) == {"x": [1, 2, 3], "y": [1, 2, 3]}


DISAGREE = {
    "a new column": ({"a": {"x": [1]}, "b": {"x": [1], "z": [2]}}, "b adds 'z'"),
    "a renamed column": ({"a": "x,y\n1,0\n", "b": "X,y\n1,0\n"}, "b lacks 'x' and adds 'X'"),
    "types": ({"a": {"x": [1]}, "b": {"x": ["one"]}}, "'x' is BIGINT in .*a, and VARCHAR in .*b"),
    "lists": ({"a": {"x": [1]}, "b": {"x": [[1]]}}, r"BIGINT\[\] in .*b"),
    "rounded IDs": ({"a": {"x": [2**60 + 1]}, "b": {"x": [1.0]}}, "all its digits"),
    "formats": ({"a": {"x": [1]}, "b": "x\n1\n"}, "a is Parquet, and .*b is not"),
    "delimiters": ({"a": "x,y\n1,0\n", "b": "x;y\n1;0\n"}, "b is separated by semicolons"),
    "partitions": ({"day=1/a": "x,y\n1,0\n", "b": "x,y\n1,0\n"}, "partitioned by 'day'"),
    "a ragged part": ({"a": "x,y\n1,0\n", "b": "x,y\n1,0\n2\n3,1\n"}, "Line 3 of .*b has 1 field"),
    "a part in mid-copy": ({"a": {"x": [1]}, "b": b"PAR1\x15\0\0"}, "b is a truncated"),
    "a Delta table": ({"a": {"x": [1]}, "_delta_log/0.json": "{}"}, "deleted and replaced rows"),
    "markers only": ({"_SUCCESS": ""}, "no file with data"),
}


@pytest.mark.parametrize("case", DISAGREE)
def test_parts_that_disagree_are_named(log, case):
    parts, message = DISAGREE[case]
    with pytest.raises(InputError, match=message):
        read_table(log(parts))


def test_a_sample_is_uniform_in_file_order_and_blind_to_the_labels(log):
    rows = np.arange(40_000)

    def sample(labels, **options):
        halves = {
            name: {"n": part, "y": labels[part]} for name, part in zip("ab", np.split(rows, 2), strict=True)
        }
        return read_table(log(halves), **options)

    table = sample(rows % 2, max_rows=4000)
    drawn = table.columns["n"].values
    assert (table.rows, table.sampled_from) == (4000, 40_000) and "4,000 of the 40,000" in table.notes[-1]
    assert (np.diff(drawn) > 0).all() and (table.columns["y"].values == drawn % 2).all()
    np.testing.assert_allclose(np.histogram(drawn, 4, (0, 40_000))[0], 1000, atol=100)
    np.testing.assert_array_equal(sample(rows % 7 == 0, max_rows=4000).columns["n"].values, drawn)
    assert (sample(rows % 2, max_rows=4000, seed=1).columns["n"].values != drawn).any()
    assert sample(rows % 2, max_rows=40_000).sampled_from is None


@pytest.mark.parametrize(
    "blank", [gzip.compress(b"", mtime=0), b"\r\n", b"\xef\xbb\xbf"], ids=["gzip", "line", "mark"]
)
def test_a_part_with_no_text_is_skipped(blank, tmp_path):
    (tmp_path / "0.csv").write_text("v,y\n1.5,0\n2.5,1\n")
    (tmp_path / "1.csv").write_bytes(blank)
    assert read_table(tmp_path).rows == 2
