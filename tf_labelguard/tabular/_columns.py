"""Decides each column's kind from all of its values, in memory that does not follow the rows."""

import re
from typing import Any, Literal, NamedTuple

from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular import _spellings as spellings
from tf_labelguard.tabular._database import Database, type_family
from tf_labelguard.tabular._inputs import InputSpec
from tf_labelguard.tabular._layout import Layout
from tf_labelguard.tabular._table import Kind, listing

_ID_NAME = re.compile(
    r"(^|[\W_])(?i:u?id|uuid|guid)\d*$|[a-z\d](Id|ID)$|^(?i:id[\W_]|(user|item|ad|movie)id$)"
)
_TIME_WORD = re.compile(r".*time(stamp)?|date|epoch|ts|ns|nanos|at")
_RECORD_TYPE = re.compile(r"(STRUCT|MAP|UNION)\(.*", re.DOTALL)
_LIST = "TRY_CAST(v AS VARCHAR[])"
_NANOSECONDS_IN_2100 = 4.1e18
_SAMPLE_ROWS = 20_000


class Reading(NamedTuple):
    """How to read one column: `cell` is SQL over a relation, and `value` is SQL over that result, `v`."""

    kind: Kind | Literal["list"]
    cell: str
    value: str = "v"

    def query(self, relation: str) -> str:
        return f"SELECT {self.value} AS v FROM (SELECT {self.cell} AS v FROM {relation})"


class ColumnJudge:
    """Looks at the column `field` of `relation`, whose type there is `sql_type`."""

    def __init__(self, database: Database, relation: str, field: str, sql_type: str, name: str) -> None:
        self._database, self._relation, self._field = database, relation, field
        self._type, self._name = sql_type, name
        self._cell = f"{field}::VARCHAR"
        self._text = spellings.trimmed(self._cell)
        self._categories = Reading("categorical", self._cell, spellings.CATEGORY)
        self.notes: list[str] = []

    def decide(self, layout: Layout | None, fed_to: InputSpec | None, *, categorical: bool) -> Reading:
        if _RECORD_TYPE.fullmatch(self._type):
            raise InputError(f"The column {self._name!r} holds records. Flatten it, or name it in `drop`.")
        if self._type.endswith("]"):
            return Reading("list", self._field)
        may_be_lists = fed_to and fed_to.shape and self._type == "VARCHAR"
        if may_be_lists and self._any("starts_with(v, '[')") and self._all(f"{_LIST} IS NOT NULL"):
            return Reading("list", self._text, _LIST)
        if categorical:
            return self._categories
        exact = bool(fed_to and "int" in fed_to.dtype)
        if fed_to and fed_to.dtype == "string":  # It gets what a request would hold, so "NA" and "007" stay.
            written = Reading("categorical", self._text if layout else self._cell, "nullif(v, '')")
            return self._categories if self._type in ("FLOAT", "DOUBLE") else written
        if type_family(self._type) == "numbers":
            return self._numbers_or_ids(Reading("numeric", self._field, "v::DOUBLE"), exact)
        if type_family(self._type) == "times":
            return Reading("time", self._field, "epoch(v)")
        # One value rules most kinds out, and saves their scans.
        found = self._select("v", f"WHERE {spellings.PRESENT} LIMIT 1")
        if not found:
            return self._categories
        first = found[0][0]
        if spellings.MAYBE_NUMBER.fullmatch(first):
            untrimmed = Reading("categorical", self._cell)
            if not self._select("1", f"WHERE v <> {spellings.trimmed('v')} LIMIT 1", untrimmed):
                self._text = self._cell  # Saves trimming in each scan below.
            if re.fullmatch(spellings.HEX_ID, first) and self._are_hex_ids(layout):
                return self._categories
            if numbers := self._numbers(bool(layout and layout.decimal_comma)):
                return self._numbers_or_ids(numbers, exact)
        if spellings.MAYBE_DATE.match(first) and (times := self._times()):
            return times
        if not _ID_NAME.search(self._name):
            self._check_mixture()
        return self._categories

    def why_unwanted(self, reading: Reading) -> str | None:
        """Recognises what exports add: an empty column after a last delimiter, and a data frame's index."""
        ((rows, present, distinct),) = self._select("count(*), count(v), count(DISTINCT v)", "", reading)
        if not present:
            return "no values"
        is_index = reading.kind == "numeric" and distinct == rows and self._largest_whole(reading) is not None
        return "numbers the rows" if is_index else None

    def _are_hex_ids(self, layout: Layout | None) -> bool:
        """12345e67 is a number too, so this is asked first."""
        expected = layout is not None and self._name in layout.hex_ids
        suspected = expected or self._any("contains(v, 'e') OR contains(v, 'E')")
        return suspected and self._all(f"regexp_full_match(v, '{spellings.HEX_ID}')")

    def _numbers(self, decimal_comma: bool) -> Reading | None:
        form = next((form for form in spellings.number_forms(decimal_comma) if self._all(form.test)), None)
        if form is None or self._any(spellings.ZERO_PADDED):
            return None
        if form.note:
            self.notes.append(f"Read {self._name!r} as numbers with {form.note}.")
        return Reading("numeric", self._text, form.value)

    def _largest_whole(self, reading: Reading) -> float | None:
        """The largest magnitude of the finite numbers, if they are all whole."""
        figures = "bool_and(v = trunc(v)), max(abs(v))"
        ((whole, largest),) = self._select(figures, "WHERE isfinite(v)", reading)
        return largest if whole else None

    def _numbers_or_ids(self, reading: Reading, exact: bool) -> Reading:
        """IDs are whole numbers with an ID's name, or with more digits than a float keeps."""
        if (largest := self._largest_whole(reading)) is None:
            return reading
        if _ID_NAME.search(self._name):
            return self._categories
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self._name).lower())
        if any(map(_TIME_WORD.fullmatch, words)) and largest < _NANOSECONDS_IN_2100 and not exact:
            return reading
        if largest >= 2**53 and (largest <= 2**64 or self._all(spellings.DIGITS)):
            return self._categories
        return reading

    def _times(self) -> Reading | None:
        iso = [spellings.ISO_TIME] if self._all(spellings.ISO_TIME.test) else []
        fitting = iso or [form for form in spellings.OTHER_TIMES if self._all(form.test)]
        year_first = not iso and self._all(spellings.YEAR_FIRST.test)
        if year_first and fitting:
            # 31-12-24 fits both ways. Read wrongly, its days become years, and spread over decades.
            forms = (spellings.YEAR_FIRST, *fitting)
            (spans,) = self._select(", ".join(f"max({form.value}) - min({form.value})" for form in forms))
            if spans[0] < 2 * min(spans[1:]):
                raise self._ambiguous("year first or year last")
        elif year_first:
            fitting = [spellings.YEAR_FIRST]
        if not fitting:
            self.notes.append(f"{self._name!r} is categorical: its dates are not all in one known form.")
            return None
        if len(fitting) > 1 and self._any(f"{fitting[0].value} <> {fitting[-1].value}"):
            raise self._ambiguous("day first or month first")
        if self._any(spellings.in_unclear_century(fitting[0])):
            raise self._ambiguous("in this century or the last, as their years have two digits")
        if fitting[0].note:
            self.notes.append(f"Read {self._name!r} as dates with {fitting[0].note}.")
        return Reading("time", self._text, fitting[0].value)

    def _ambiguous(self, choices: str) -> InputError:
        return InputError(
            f"The dates in {self._name!r} could be {choices}. Write them like 2024-12-31, "
            "or name the column in `drop` or `categorical`."
        )

    def _check_mixture(self) -> None:
        """One stray word must not turn a measurement into thousands of categories unnoticed."""

        def levels(relation: str) -> tuple[int, int, list[str]]:
            """How many there are, how many of them are words, and the first few words."""
            words = f"FILTER (NOT regexp_full_match(v, '{spellings.NUMBER_LIKE}'))"
            distinct = f"SELECT DISTINCT v FROM ({self._categories.query(relation)})"
            query = f"SELECT count(v), count(v) {words}, min(v, 3) {words} FROM ({distinct})"
            return self._database.execute(query).fetchall()[0]

        first_rows = f"(FROM {self._relation} WHERE {self._cell} <> '' LIMIT {_SAMPLE_ROWS})"
        distinct, words, _ = levels(first_rows)
        if 2 * words >= distinct:
            return
        distinct, words, examples = levels(self._relation)
        if words and distinct > 11 * words:
            raise InputError(
                f"The column {self._name!r} holds numbers and also text, such as {listing(examples)}. Empty "
                "those cells, remove any second header or row of totals, or name the column in "
                "`categorical` or `drop`."
            )
        self.notes.append(f"{self._name!r} is categorical: it holds zero-padded codes, or not only numbers.")

    def _all(self, test: str) -> bool:
        """Whether every value that is present passes."""
        fails = f"v IS NOT NULL AND NOT coalesce({test}, false)"
        return not self._any(f"CASE WHEN {fails} THEN {spellings.PRESENT} END")

    def _any(self, test: str) -> bool:
        return bool(self._select("1", f"WHERE {test} LIMIT 1"))

    def _select(self, what: str, rest: str = "", reading: Reading | None = None) -> list[tuple[Any, ...]]:
        """Queries `v`, which is the value of `reading`, or else the trimmed text."""
        values = (reading or Reading("categorical", self._text)).query(self._relation)
        return self._database.execute(f"SELECT {what} FROM ({values}) {rest}").fetchall()
