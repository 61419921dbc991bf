import codecs
import csv
import gzip
import io
import pickle
import tempfile

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather, orc

from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular import Encoder, binary_labels, read_table, time_order
from tf_labelguard.tabular._spellings import category_text

PLAIN = "x,city,y\n1.5,Oslo,0\n2,Zürich,1\n,Oslo,0\n"
EXPECTED = {"x": [1.5, 2, None], "city": ["Oslo", "Zürich", "Oslo"], "y": [0, 1, 0]}
ADULT = (
    "age,workclass,fnlwgt,education,education-num,marital-status,occupation,relationship,race,sex,"
    "capital-gain,capital-loss,hours-per-week,native-country,income"
)


def cells(column):
    if column.kind == "categorical":
        return [column.levels[code] if code >= 0 else None for code in column.values]
    return [None if np.isnan(value) else value for value in column.values.tolist()]


def contents(table):
    return {name: cells(column) for name, column in table.columns.items()}


def parquet(path, query):
    duckdb.sql(query).write_parquet(str(path))
    return path


SAME_TABLE = {
    "plain": PLAIN,
    "tabs": PLAIN.replace(",", "\t"),
    "semicolons": PLAIN.replace(",", ";"),
    "decimal comma": PLAIN.replace(",", ";").replace(".", ","),
    "gzip": gzip.compress(PLAIN.encode()),
    "bom": codecs.BOM_UTF8 + PLAIN.encode(),
    "utf-16": PLAIN.encode("utf-16"),
    "utf-32, big-endian": codecs.BOM_UTF32_BE + PLAIN.encode("utf-32-be"),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "mixed line ends": PLAIN.replace("\n", "\r\n", 2),
    "no final newline": PLAIN.strip(),
    "blank lines": PLAIN.replace("\n", "\n\n") + "  \n,,\n",
    "spaces": PLAIN.replace(",", ", ").replace("Oslo", '"Oslo"'),
    "title": "Clicks\n\n" + PLAIN,
    "padded title": "Clicks,,\n,,\n" + PLAIN,
    "metadata": "Author,me\n\n" + PLAIN,
    "comment": "# exported, today\n" + PLAIN,
    "trailing delimiter": PLAIN.replace("\n", ",\n"),
    "index": ",x,city,y\n0,1.5,Oslo,0\n1,2,Zürich,1\n2,?,Oslo,0\n",
    "concatenated": PLAIN.replace("2,", "x,city,y\n2,"),
    "decomposed accent": PLAIN.replace("ü", "u\N{COMBINING DIAERESIS}"),
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_ordinary_forms_give_the_same_table(read, form):
    table = read(SAME_TABLE[form])
    assert (table.rows, contents(table)) == (3, EXPECTED)


def test_whatever_is_skipped_is_noted(read):
    notes = " ".join(read("Clicks\n" + PLAIN + ",,\nx,city,y\n").notes)
    assert all(part in notes for part in ("commas", "1 title", "1 row(s) with no values", "1 repeat"))


def test_quotes_hold_newlines_and_delimiters_in_header_and_rows(read):
    table = read('"a\nb",y\n"one, ""two""\n#three",1\n#four,0\n')
    assert contents(table) == {"a\nb": ['one, "two"\n#three', "#four"], "y": [1, 0]}


@pytest.mark.parametrize("name", ["t[1].csv", "t*.csv", 'it\'s "t" ?.csv', "t.parquet", "t.gz"])
def test_the_name_is_only_a_name(read, tmp_path, name):
    (tmp_path / "t1.csv").write_text("x,city,y\n9,Rome,1\n")
    assert contents(read(PLAIN, name)) == EXPECTED


def test_no_copy_is_left_behind(read, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch[1]"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert read(PLAIN).rows == 3
    with pytest.raises(InputError):
        read(PLAIN + "1\n")
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("name", "texts", "kind", "expected"),
    [
        ("userId", ["7", "10"], "categorical", None),
        ("item_id", ["7", "10"], "categorical", None),
        ("Clothing ID", ["7", "10"], "categorical", None),
        ("bid", ["7", "10"], "numeric", [7, 10]),
        ("PAID", ["7", "10"], "numeric", [7, 10]),
        ("key", ["18446744073709551615", "18446744073709551614"], "categorical", None),
        ("sim", ["89000000000000000001", "89000000000000000002"], "categorical", None),
        ("card", ["1" * 40, "2" * 40], "categorical", None),
        ("candidate", [str(2**60), str(2**60 + 1)], "categorical", None),
        ("lifetime_key", [str(2**63), str(2**63 + 1)], "categorical", None),
        ("createdAt", [str(2**60), str(2**60 + 2**40)], "numeric", [2**60, 2**60 + 2**40]),
        ("mass", ["1e30", "2e30"], "numeric", [1e30, 2e30]),
        ("user_id", ["1.0", "1", "20.00", ""], "categorical", ["1", "1", "20", None]),
        ("zip", [" 01234", "\t90210 "], "categorical", ["01234", "90210"]),
        ("hash", [" 12345e67", " 12345678"], "categorical", ["12345e67", "12345678"]),
        ("hash", ["12345E67", "12345678"], "categorical", None),
        ("x", ["1\N{NO-BREAK SPACE}", " 2", " NA"], "numeric", [1, 2, None]),
        ("at", ["70-01-02", "70-01-03"], "time", [86400, 2 * 86400]),
        ("at", ["13/01/24", "31/01/24"], "time", [1705104000, 1706659200]),
        ("zip", ["01234", "90210"], "categorical", None),
        ("hash", ["12345e67", "12345678"], "categorical", None),
        ("size", ["1_2", "3_4"], "categorical", None),
        ("app", ["1.2.10", "3.4.11"], "categorical", None),
        ("kids", ["1", "2", "3+"], "categorical", None),
        ("stamp", ["1537799250", "1537799251"], "numeric", [1537799250, 1537799251]),
        ("x", ["inf", "NA", "-", "1e3"], "numeric", [None, None, None, 1000]),
        ("x", ["$1,234.50", "(12)", "\N{MINUS SIGN}3"], "numeric", [1234.5, -12, -3]),
        ("x", ["1.234,5", "7"], "numeric", [1234.5, 7]),
        ("at", ["1970-01-02", "1970-01-01T02:00:01+02:00", ""], "time", [86400, 1, None]),
        ("at", ["02/01/1970", "13/01/1970"], "time", [86400, 12 * 86400]),
        ("at", ["01/02/1970", "01/13/1970"], "time", [86400, 12 * 86400]),
        ("at", ["Jan 2, 1970"], "time", [86400]),
    ],
)
def test_kinds_and_values(read, name, texts, kind, expected):
    column = read(f"{name},y\n" + "".join(f'"{text}",1\n' for text in texts)).columns[name]
    assert (column.kind, cells(column)) == (kind, expected or texts)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('x,y\n"1,234",0\n', 1234),
        ("x;y\n1,234;0\n", 1.234),
        ("x;y\n1.234;0\n", 1.234),
        ("x;y\n1.234;0,5\n", 1234),
    ],
)
def test_the_file_settles_the_decimal_mark(read, text, expected):
    assert cells(read(text).columns["x"]) == [expected]


def test_a_number_with_both_marks_settles_them_for_the_other_columns(read):
    assert contents(read("price;count\n1.234,5;1.003\n2.000,25;7\n"))["count"] == [1003, 7]


def test_the_last_row_counts_for_the_kind(read):
    table = read("x,z\n" + "1,1\n" * 30_000 + "1.5,many\n")
    assert (cells(table.columns["x"])[-1], cells(table.columns["z"])[-1]) == (1.5, "many")


@pytest.mark.long
def test_categories_keep_their_rows_across_threads(read):
    users = [str(index * 7919 % 1000) for index in range(300_000)]
    table = read("user_id,n\n" + "".join(f"{user},{index}\n" for index, user in enumerate(users)))
    assert contents(table) == {"user_id": users, "n": list(range(300_000))}


def test_drop_and_categorical(read):
    table = read(PLAIN, drop=["city"], categorical=["x"])
    assert contents(table) == {"x": ["1.5", "2", None], "y": [0, 1, 0]}
    with pytest.raises(InputError, match="`drop` removes"):
        table.require(["city"], "`label`")


def test_numbered_columns_are_a_header(read):
    assert list(read("0,1,2,y\n.5,.1,.2,no\n.3,.2,.1,yes\n").columns) == ["0", "1", "2", "y"]


def test_columns_that_repeat_the_header_skip_it(read):
    assert contents(read(PLAIN, columns=["x", "city", "y"])) == EXPECTED


def test_criteo_layout(read):
    names = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
    rows = [
        ["0", *[""] * 39],
        ["1", *["-1"] * 13, "12345678", "1234e567", *["68fd1e64"] * 23, ""],
        ["0", *["12345678"] * 13, "87654321", "00001234", *[""] * 24],
    ]
    table = read("".join("\t".join(row) + "\n" for row in rows), columns=names)
    assert [column.kind for column in table.columns.values()] == ["numeric"] * 14 + ["categorical"] * 26
    assert cells(table.columns["I1"]) == [None, -1, 12345678]
    assert cells(table.columns["C2"]) == [None, "1234e567", "00001234"]


def test_parquet(tmp_path):
    query = """FROM (VALUES (9007199254740993, 0.5::FLOAT, 'a', DATE '1970-01-02', true, [1]),
        (9007199254740992, NULL, NULL, NULL, false, [2])) t(key, x, "a ""b", day, y, tags)"""
    path = parquet(tmp_path / "t.parquet", query).rename(tmp_path / "t[*]'")
    assert contents(read_table(path, drop=["tags"])) == {
        "key": ["9007199254740993", "9007199254740992"],
        "x": [0.5, None],
        'a "b': ["a", None],
        "day": [86400, None],
        "y": ["true", "false"],
    }
    assert read_table(path).lists["tags"].to_pylist() == [[1], [2]]
    with pytest.raises(InputError, match="Leave out `columns`"):
        read_table(path, columns=["a"])


def test_damaged_parquet(read, tmp_path):
    whole = parquet(tmp_path / "t.parquet", "FROM range(1000)").read_bytes()
    for damaged in (whole[:-20], whole[:5] + b"\xff" * 50 + whole[55:]):
        with pytest.raises(InputError, match="damaged Parquet"):
            read(damaged)


BAD = {
    "empty": ("", {}, "is empty"),
    "blank": (" \n\n", {}, "is empty"),
    "header only": ("x,y\n", {}, "no rows"),
    "short row": (PLAIN + "1,Oslo\n", {}, "Line 5 .* 2 field"),
    "long row": (PLAIN + "1,Oslo,0,7\n", {}, "Line 5 .* 4 field"),
    "short first row": ("x,city,y\n1\n2,a,0\n3,b,1\n", {}, "Line 2 .* 1 field"),
    "short header": ("x,y\n1,a,0\n2,b,1\n", {}, "Line 2 .* 3 field"),
    "late short row": (PLAIN + "1,Oslo,0\n" * 30_000 + "1,Os", {}, "Line 30,005"),
    "open quote": (PLAIN + '1,Oslo,"0\n2,Oslo,1\n', {}, "Line 5 .* quote"),
    "stray quotes": ('x\tt\ty\n1\t"a\t0\n2\tb"\t1\n', {}, "stray quote"),
    "backslashes": (PLAIN + '1,"the \\"old\\" town",0\n', {}, "Line 5 .* backslash"),
    "backslashes and a comma": (PLAIN + '1,"5\\", wide",0\n', {}, "Line 5 .* backslash"),
    "truncated gzip": (gzip.compress(PLAIN.encode() * 99)[:-9], {}, "truncated"),
    "duplicate names": ("x,x,y\n1,2,0\n", {}, "duplicate column names: 'x'"),
    "cp1252": (PLAIN.encode("cp1252"), {}, "not UTF-8"),
    "binary": (b"a,b\n\0\1", {}, "NUL"),
    "only NULs": (bytes(4096), {}, "NUL"),
    "NULs after": (PLAIN.encode() + bytes(512), {}, "NUL"),
    **{f"{count} NULs before": (bytes(count) + PLAIN.encode(), {}, "NUL") for count in (1, 2, 3, 512)},
    "a NUL before an index column": (b"\0,x,y\n0,1,0\n", {}, "NUL"),
    "NUL-padded fields": (b"x\0,y\0\n1\0,0\0\n", {}, "NUL"),
    "packed numbers": (np.arange(1000, 2000, dtype="<u2").tobytes()[48:], {}, "not UTF-8"),
    **{f"short: {head}": (head, {}, "NUL") for head in (b"\0", b"a\0", b"\0a", b"a\0b", b"a\0bc")},
    "one letter": ("a", {}, "no rows"),
    "only a mark": (codecs.BOM_UTF16_LE, {}, "is empty"),
    **{
        f"{x} with no mark": (PLAIN.encode(x), {}, "not UTF-8")
        for x in ("utf-16-le", "utf-16-be", "utf-32-le")
    },
    "UTF-16 cut short": (PLAIN.encode("utf-16")[:-1], {}, "not UTF-8"),
    "workbook": (b"PK\x03\x04rest", {}, "Excel"),
    "no header": ("1,a,0\n2,b,1\n", {}, "no header.*`columns`"),
    "no header, words": ("a,u,no\nb,u,yes\na,v,no\n", {}, "no header"),
    "column count": ("1,a,0\n2,b,1\n", {"columns": ["x", "y"]}, "2 names.*3 fields"),
    "needless columns": (PLAIN, {"columns": ["a", "b", "c"]}, "already has a header"),
    "unknown drop": (PLAIN, {"drop": ["City"]}, "`drop`.*Did you mean 'city'"),
    "unknown categorical": (PLAIN, {"categorical": ["q"]}, "`categorical`.*no column 'q'"),
    "stray word": ("x,y\n" + "".join(f"{i},0\n" for i in range(50)) + "oops,1\n", {}, "'oops'"),
    "year first": ("d,y\n24/12/01,0\n24/12/30,1\n", {}, "'d' could be year first"),
    "year first, named month": ("d,y\n24-Dec-01,0\n24-Dec-30,1\n", {}, "year first"),
    "spaces between": ("x city y\n1 a 0\n2 b 1\n", {}, "separated by ' '"),
    "colons between": ("1::a::0\n2::b, c::1\n3::d::1\n", {"columns": ["x", "t", "y"]}, "separated by ':'"),
    "Hive's separator": ("1\x01a\x010\n2\x01b\x011\n", {}, r"separated by '\\x01'"),
    "pickle": (pickle.dumps({"y": [1]}), {}, "pickle"),
    "ambiguous dates": ("d,y\n01/02/2024,0\n03/04/2024,1\n", {}, "day first or month first"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_files_name_the_cause(read, case):
    content, options, message = BAD[case]
    with pytest.raises(InputError, match=message):
        read(content, **options)


def test_bad_paths(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_table(tmp_path / "*.csv")
    with pytest.raises(InputError, match="holds no file"):
        read_table(tmp_path)


def test_time_order(read):
    table = read("n,d,word,gap\n3,2024-03-01,a,1\n1,2023-12-31,b,\n3,2024-01-01,c,2\n2,2024-01-01,d,3\n")
    assert time_order(table, "n").tolist() == [1, 3, 0, 2]
    assert time_order(table, "d").tolist() == [1, 2, 3, 0]
    for name, message in {"word": "categorical", "gap": "missing in 1", "when": "no column"}.items():
        with pytest.raises(InputError, match=message):
            time_order(table, name)


@pytest.mark.parametrize(
    ("name", "label", "positive", "rows", "positives"),
    [
        ("bank-additional-full.csv.gz", "y", None, 41_188, 4_640),
        ("online_shoppers_intention.csv.gz", "Revenue", None, 12_330, 1_908),
        ("open-bandit-women.csv.gz", "click", None, 10_000, 46),
        ("movielens-small-ratings.csv.gz", "rating", ">=4.5", 100_836, 21_762),
        ("adult.data.gz", "income", ">50K", 32_561, 7_841),
        ("adult.test.gz", "income", ">50K.", 16_281, 3_846),
    ],
)
def test_public_data(data_dir, name, label, positive, rows, positives):
    table = read_table(data_dir / name, columns=ADULT.split(",") if "adult" in name else None)
    assert (table.rows, binary_labels(table, label, positive).values.sum()) == (rows, positives)


@pytest.mark.long
def test_reviews_match_the_standard_library(data_dir):
    path = data_dir / "clothing-reviews.csv.gz"
    rows = list(csv.DictReader(io.StringIO(gzip.decompress(path.read_bytes()).decode(), newline=None)))
    table = contents(read_table(path))
    assert table["Age"] == [int(row["Age"]) for row in rows]
    assert table["Clothing ID"] == [row["Clothing ID"] for row in rows]
    assert [(text or "").split() for text in table["Review Text"]] == [
        row["Review Text"].split() for row in rows
    ]


def test_too_many_columns_are_refused(read):
    def table(width):
        return "\n".join([",".join(f"x{i}" for i in range(width)), ",".join("1" * width)])

    with pytest.raises(InputError, match="2,001 columns, and the limit is 2,000"):
        read(table(2001))


def test_a_large_table_gives_the_same_inputs(read, monkeypatch):
    text = "user_id,age,y\n" + "".join(f"{i % 7},{i % 5 or ''},{i % 2}\n" for i in range(100))
    table = read(text)
    expected = Encoder.fit(table, table.columns, np.arange(5)).transform(table)
    monkeypatch.setattr("tf_labelguard.tabular._read._LARGE_BYTES", 0)
    table = read(text)
    found = Encoder.fit(table, table.columns, np.arange(5)).transform(table)
    assert np.array_equal(found.ids, expected.ids) and np.array_equal(found.numeric, expected.numeric)


@pytest.mark.parametrize(("write", "name"), [(feather.write_feather, "Feather"), (orc.write_table, "ORC")])
def test_other_formats_are_named(tmp_path, write, name):
    write(pa.table({"y": [0, 1]}), str(tmp_path / "table"))
    with pytest.raises(InputError, match=name):
        read_table(tmp_path / "table")


def test_one_column_and_a_header_that_starts_like_orc_are_text(read):
    assert contents(read("ORCID of user\na-1\nb-2\n")) == {"ORCID of user": ["a-1", "b-2"]}


def test_parquet_names_that_differ_only_in_case_stay(tmp_path):
    pq.write_table(pa.table({"v": [1, 2], "V": [3, 4]}), tmp_path / "a.parquet")
    assert contents(read_table(tmp_path)) == {"v": [1, 2], "V": [3, 4]}
    pq.write_table(pa.table({"V": [7], "v": [5]}), tmp_path / "b.parquet")
    with pytest.raises(InputError, match="letter case"):
        read_table(tmp_path)


def test_years_of_two_digits_are_read_only_where_their_century_is_clear(read):
    for written, years in (("13/12/99 14/01/24", [1999, 2024]), ("13/12/2060 14/01/1960", [2060, 1960])):
        seconds = read("d,y\n" + "".join(f"{day},0\n" for day in written.split())).columns["d"].values
        assert (1970 + seconds // (365.25 * 86400)).tolist() == years
    with pytest.raises(InputError, match="'born' could be in this century or the last"):
        read("born,y\n13/12/60,0\n14/01/85,1\n")


def test_a_category_has_the_same_text_in_a_file_and_in_a_request(tmp_path):
    texts = ["a", " a\N{NO-BREAK SPACE}", "u\N{COMBINING DIAERESIS}\r", "1.0", "-2.00 ", "1.50", "a.0", " NA"]
    pq.write_table(pa.table({"x": texts}), path := tmp_path / "t.parquet")
    expected = ["a", "a", "ü", "1", "-2", "1.50", "a.0", None]
    assert cells(read_table(path).columns["x"]) == [category_text(text) or None for text in texts] == expected


def test_parquet_ids_keep_their_digits_whatever_their_type(tmp_path):
    query = "FROM (VALUES (7::DOUBLE, 89000000000000000001::DECIMAL(20)), (NULL, 2)) t(user_id, sim)"
    table = read_table(parquet(tmp_path / "t.parquet", query))
    assert contents(table) == {"user_id": ["7", None], "sim": ["89000000000000000001", "2"]}


def test_a_wide_table_is_read_and_sampled(read):
    text = "\n".join(",".join(f"{row}{i}" for i in range(230)) for row in ("x", "1", "2", "3"))
    table = contents(read(text, max_rows=2, drop=[f"x{i}" for i in range(2, 229)]))
    assert [[f"{x:.0f}"[0] for x in values] for values in table.values()] == [
        [f"{x:.0f}"[0] for x in table["x0"]]
    ] * 3
    assert [x % 1000 for x in table["x229"]] == [229, 229]
