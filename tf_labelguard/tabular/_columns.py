"""Decides each column's kind from all of its values, and moves it from DuckDB to NumPy."""

import re

import duckdb
import numpy as np

from tf_labelguard._errors import InputError
from tf_labelguard.tabular import _spellings as spellings
from tf_labelguard.tabular._table import Column, listing

_ID_NAME = re.compile(
    r"(^|[\W_])(?i:u?id|uuid|guid)\d*$|[a-z\d](Id|ID)$|^(?i:id[\W_]|(user|item|ad|movie)id$)"
)
_TIME_NAME = re.compile(r"time|date|epoch|(^|_)(ts|ns|at)$", re.IGNORECASE)
_NUMBER_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)")
_NESTED_TYPE = re.compile(r".*\]|(STRUCT|MAP|UNION)\(.*", re.DOTALL)
_SAMPLE_LEVELS = 2048


class ColumnReader:
    """Reads the columns c0, c1, ... of the relation `raw`."""

    def __init__(self, database: duckdb.DuckDBPyConnection, notes: list[str], *, decimal_comma: bool) -> None:
        self._database, self._notes, self._decimal_comma = database, notes, decimal_comma
        self._types = [str(kind) for kind in database.sql("FROM raw").types]
        self.rows: int = database.execute("SELECT count(*) FROM raw").fetchall()[0][0]

    def read(self, index: int, name: str, *, categorical: bool, hex_ids: bool) -> Column:
        kind = self._types[index]
        if _NESTED_TYPE.fullmatch(kind):
            raise InputError(f"The column {name!r} holds lists or records. Flatten it, or name it in --drop.")
        self._database.execute(f"CREATE OR REPLACE VIEW cells AS SELECT c{index}::VARCHAR AS v FROM raw")
        if _NUMBER_TYPE.fullmatch(kind) and not categorical:
            return self._numbers_or_ids(name, self._floats(f"SELECT c{index}::DOUBLE FROM raw"))
        if kind.startswith(("DATE", "TIMESTAMP")) and not categorical:
            return Column("time", self._floats(f"SELECT epoch(c{index}) FROM raw"))
        # One value rules most kinds out, and saves their scans.
        found = self._database.execute(f"SELECT v FROM cells WHERE {spellings.PRESENT} LIMIT 1").fetchall()
        if categorical or not found:
            return self._categories()
        first = found[0][0]
        if spellings.MAYBE_NUMBER.fullmatch(first):
            if re.fullmatch(spellings.HEX_ID, first) and self._are_hex_ids(expected=hex_ids):
                return self._categories()
            if (numbers := self._numbers(name)) is not None:
                return self._numbers_or_ids(name, numbers)
        if spellings.MAYBE_DATE.match(first) and (times := self._times(name)) is not None:
            return Column("time", times)
        column = self._categories()
        if not _ID_NAME.search(name):
            self._check_mixture(name, column.levels)
        return column

    def _are_hex_ids(self, *, expected: bool) -> bool:
        """12345e67 is a number too, so this is asked first."""
        suspected = expected or self._any("contains(v, 'e')")
        return suspected and self._all(f"regexp_full_match(v, '{spellings.HEX_ID}')")

    def _numbers_or_ids(self, name: str, numbers: np.ndarray) -> Column:
        return self._categories() if _are_ids(name, numbers) else Column.from_numbers(numbers)

    def _numbers(self, name: str) -> np.ndarray | None:
        forms = spellings.number_forms(self._decimal_comma)
        form = next((form for form in forms if self._all(form.test)), None)
        if form is None or self._any(spellings.ZERO_PADDED):
            return None
        if form.note:
            self._notes.append(f"Read {name!r} as numbers with {form.note}.")
        return self._floats(f"SELECT {form.value} FROM cells")

    def _times(self, name: str) -> np.ndarray | None:
        iso = [spellings.ISO_TIME] if self._all(spellings.ISO_TIME.test) else []
        fitting = iso or [form for form in spellings.OTHER_TIMES if self._all(form.test)]
        readings = [self._floats(f"SELECT {form.value} FROM cells") for form in fitting]
        if not readings:
            self._notes.append(
                f"{name!r} looks like dates, but not all in one known form: it is categorical."
            )
            return None
        if not np.array_equal(readings[0], readings[-1], equal_nan=True):
            raise InputError(
                f"The dates in {name!r} could be day first or month first. Write them like 2024-12-31, "
                "or name the column in --drop or --categorical."
            )
        if fitting[0].note:
            self._notes.append(f"Read {name!r} as dates with {fitting[0].note}.")
        return readings[0]

    def _categories(self) -> Column:
        """Cleans the distinct values only, then joins the rows to them."""
        # Its own statement: as a subquery, DuckDB would move the cleaning before the DISTINCT.
        self._database.execute("CREATE OR REPLACE TABLE written AS SELECT DISTINCT v FROM cells")
        self._database.execute(
            f"""CREATE OR REPLACE TABLE dictionary AS
            SELECT v, level, (dense_rank() OVER (ORDER BY level) - 1)::INTEGER AS code
            FROM (SELECT v, {spellings.CATEGORY} AS level FROM written)
            WHERE level NOT IN {spellings.MISSING}"""
        )
        words = self._database.execute("SELECT code, level FROM dictionary").fetchnumpy()
        levels = np.empty(np.max(words["code"], initial=-1) + 1, object)
        levels[words["code"]] = words["level"]
        pairs = self._database.execute(
            """SELECT position, code
            FROM (SELECT row_number() OVER () - 1 AS position, v FROM cells) JOIN dictionary USING (v)"""
        ).fetchnumpy()
        codes = np.full(self.rows, -1, np.int32)
        codes[pairs["position"]] = pairs["code"]
        return Column.from_codes(codes, levels.tolist())

    def _check_mixture(self, name: str, levels: tuple[str, ...]) -> None:
        """One stray word must not turn a measurement into thousands of categories unnoticed."""
        sample = levels[:: 1 + len(levels) // _SAMPLE_LEVELS]
        if 2 * sum(bool(spellings.NUMBER_LIKE.fullmatch(text)) for text in sample) <= len(sample):
            return
        words = [text for text in levels if not spellings.NUMBER_LIKE.fullmatch(text)]
        if words and len(levels) > 11 * len(words):
            raise InputError(
                f"The column {name!r} holds numbers and also text: {listing(words, 3)}. Empty those cells, "
                "remove any second header or row of totals, or name the column in --categorical or --drop."
            )
        self._notes.append(f"{name!r} is categorical: it holds zero-padded codes, or not only numbers.")

    def _all(self, test: str) -> bool:
        """Whether every value that is present passes."""
        return not self._any(
            f"CASE WHEN v IS NOT NULL AND NOT coalesce({test}, false) THEN {spellings.PRESENT} END"
        )

    def _any(self, test: str) -> bool:
        return bool(self._database.execute(f"SELECT 1 FROM cells WHERE {test} LIMIT 1").fetchall())

    def _floats(self, query: str) -> np.ndarray:
        (values,) = self._database.execute(query).fetchnumpy().values()
        return np.ma.filled(values, np.nan)


def _are_ids(name: str, numbers: np.ndarray) -> bool:
    """Whole numbers with an ID's name, or 64-bit ones, whose last digits a float would lose."""
    known = numbers[np.isfinite(numbers)]
    if not len(known) or not np.array_equal(known, known.round()):
        return False
    return bool(
        _ID_NAME.search(name) or (2**53 <= np.abs(known).max() <= 2**64 and not _TIME_NAME.search(name))
    )
