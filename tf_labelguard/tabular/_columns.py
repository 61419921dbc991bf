"""Decides each column's kind from all of its values, and moves it from DuckDB to NumPy."""

import re
from typing import Any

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
_PROBE_ROWS = 2048


class ColumnReader:
    """Reads the columns c0, c1, ... of the relation `raw`."""

    def __init__(self, database: duckdb.DuckDBPyConnection, notes: list[str], *, decimal_comma: bool) -> None:
        self._database, self._notes, self._decimal_comma = database, notes, decimal_comma
        self._types = [str(kind) for kind in database.sql("FROM raw").types]
        self.rows: int = self._one("SELECT count(*) FROM raw")

    def read(self, index: int, name: str, *, categorical: bool, hex_ids: bool) -> Column:
        kind = self._types[index]
        if _NESTED_TYPE.fullmatch(kind):
            raise InputError(f"The column {name!r} holds lists or records. Flatten it, or name it in --drop.")
        self._database.execute(f"CREATE OR REPLACE VIEW cells AS SELECT c{index}::VARCHAR AS v FROM raw")
        if categorical or (hex_ids and self._all(spellings.HEX_ID)):
            return self._categories()
        if _NUMBER_TYPE.fullmatch(kind):
            numbers: np.ndarray | None = self._floats(f"SELECT c{index}::DOUBLE FROM raw")
        elif kind.startswith(("DATE", "TIMESTAMP")):
            return Column("time", self._floats(f"SELECT epoch(c{index}) FROM raw"))
        else:
            numbers = self._numbers(name)
        if numbers is not None:
            return self._categories() if _are_ids(name, numbers) else Column.from_numbers(numbers)
        if (times := self._times(name)) is not None:
            return Column("time", times)
        column = self._categories()
        if not _ID_NAME.search(name):
            self._check_mixture(name, column)
        return column

    def _numbers(self, name: str) -> np.ndarray | None:
        forms = spellings.number_forms(self._decimal_comma)
        form = next((form for form in forms if self._all(form.test)), None)
        if form is None or (self._all(spellings.HEX_ID) and self._any("contains(v, 'e')")):
            return None
        if self._any(spellings.ZERO_PADDED):
            return None
        if form.note:
            self._notes.append(f"Read {name!r} as numbers with {form.note}.")
        return self._floats(f"SELECT {form.value} FROM cells")

    def _times(self, name: str) -> np.ndarray | None:
        if not self._all(spellings.DATE_LIKE):
            return None
        fitting = [form for form in spellings.TIME_FORMS if self._all(form.test)]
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
        """Cleans the distinct values only, and lets DuckDB's enum map the rows to them."""
        self._database.execute(
            "CREATE TYPE spelling AS ENUM (SELECT DISTINCT v FROM cells WHERE v IS NOT NULL UNION SELECT '')"
        )
        cleaned = [text.strip() for text in self._one("SELECT enum_range(NULL::spelling)")]
        indices = self._array("SELECT enum_code(coalesce(v, '')::spelling) FROM cells")
        self._database.execute("DROP TYPE spelling")
        levels = sorted(set(cleaned) - spellings.MISSING)
        codes = {level: code for code, level in enumerate(levels)}
        return Column.from_codes(np.array([codes.get(text, -1) for text in cleaned])[indices], levels)

    def _check_mixture(self, name: str, column: Column) -> None:
        """One stray word must not turn a measurement into thousands of categories unnoticed."""
        words = [text for text in column.levels if not spellings.NUMBER_LIKE.fullmatch(text)]
        numbers = len(column.levels) - len(words)
        if words and numbers > max(10, 10 * len(words)):
            raise InputError(
                f"The column {name!r} holds numbers and also text: {listing(words, 3)}. Leave missing "
                "values empty, or name the column in --categorical or --drop."
            )
        if numbers > len(words):
            self._notes.append(f"{name!r} is categorical: it holds codes, or more than plain numbers.")

    def _all(self, test: str) -> bool:
        """Whether there are values and all pass. Most tests fail in the first rows, so those go first."""
        failing = f"v IS NOT NULL AND NOT coalesce({test}, false)"
        if self._one(
            f"SELECT count(*) FROM (FROM cells LIMIT {_PROBE_ROWS}) WHERE {failing} AND {spellings.PRESENT}"
        ):
            return False
        return self._any(spellings.PRESENT) and not self._any(
            f"CASE WHEN {failing} THEN {spellings.PRESENT} END"
        )

    def _any(self, test: str) -> bool:
        return bool(self._database.execute(f"SELECT 1 FROM cells WHERE {test} LIMIT 1").fetchall())

    def _one(self, query: str) -> Any:
        return self._database.execute(query).fetchall()[0][0]

    def _array(self, query: str) -> Any:
        (array,) = self._database.execute(query).fetchnumpy().values()
        return array

    def _floats(self, query: str) -> np.ndarray:
        return np.ma.filled(self._array(query), np.nan)


def _are_ids(name: str, numbers: np.ndarray) -> bool:
    """Whole numbers with an ID's name, or 64-bit ones, whose last digits a float would lose."""
    known = numbers[np.isfinite(numbers)]
    if not len(known) or not np.array_equal(known, known.round()):
        return False
    return bool(
        _ID_NAME.search(name) or (2**53 <= np.abs(known).max() <= 2**64 and not _TIME_NAME.search(name))
    )
