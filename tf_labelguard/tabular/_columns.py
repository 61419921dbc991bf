"""Decides each column's kind from all of its values, in memory that does not follow the rows."""

import re
from typing import Any, Literal, NamedTuple

from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular import _spellings as spellings
from tf_labelguard.tabular._database import Database
from tf_labelguard.tabular._inputs import InputSpec
from tf_labelguard.tabular._layout import Layout
from tf_labelguard.tabular._table import Kind, listing

_ID_NAME = re.compile(
    r"(^|[\W_])(?i:u?id|uuid|guid)\d*$|[a-z\d](Id|ID)$|^(?i:id[\W_]|(user|item|ad|movie)id$)"
)
_TIME_WORD = re.compile(r".*time(stamp)?|date|epoch|ts|ns|nanos|at")
_WHOLE_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|DECIMAL\(.*\)")
_FLOAT_TYPES = ("FLOAT", "DOUBLE")
_RECORD_TYPE = re.compile(r"(STRUCT|MAP|UNION)\(.*", re.DOTALL)
_NANOSECONDS_IN_2100 = 4.1e18
_SAMPLE_ROWS = 20_000


class ColumnSql(NamedTuple):
    """How to read one column: `cell` is SQL over the relation, and `value` is SQL over that result, `v`."""

    kind: Kind | Literal["list"]
    cell: str
    value: str


class _NumberSummary(NamedTuple):
    """What is known of a column's finite numbers."""

    whole: bool
    least: float
    most: float


class ColumnJudge:
    """Looks at the column `field` of `relation`, whose type there is `sql_type`."""

    def __init__(self, database: Database, relation: str, field: str, sql_type: str, name: str) -> None:
        self._database, self._relation, self._field = database, relation, field
        self._type, self._name = sql_type, name
        self._text = spellings.trimmed(f"{field}::VARCHAR")
        self._categories = ColumnSql("categorical", f"{field}::VARCHAR", spellings.CATEGORY)
        self.notes: list[str] = []

    def decide(
        self, *, categorical: bool, hex_ids: bool, layout: Layout | None, fed_to: InputSpec | None
    ) -> ColumnSql:
        if _RECORD_TYPE.fullmatch(self._type):
            raise InputError(f"The column {self._name!r} holds records. Flatten it, or name it in `drop`.")
        if self._type.endswith("]"):
            return ColumnSql("list", self._field, "v")
        if fed_to and fed_to.shape and self._type == "VARCHAR" and self._are_lists():
            return ColumnSql("list", self._text, "TRY_CAST(v AS VARCHAR[])")
        if categorical:
            return self._categories
        exact = bool(fed_to and "int" in fed_to.dtype)
        if fed_to and fed_to.dtype == "string":
            return self._as_written(trim=layout is not None)
        if self._type in _FLOAT_TYPES or _WHOLE_TYPE.fullmatch(self._type):
            return self._numbers_or_ids(ColumnSql("numeric", self._field, "v::DOUBLE"), exact)
        if self._type.startswith(("DATE", "TIMESTAMP")):
            return ColumnSql("time", self._field, "epoch(v)")
        # One value rules most kinds out, and saves their scans.
        found = self._select("v", f"WHERE {spellings.PRESENT} LIMIT 1")
        if not found:
            return self._categories
        first = found[0][0]
        if spellings.MAYBE_NUMBER.fullmatch(first):
            if not self._select("1", f"WHERE v <> {spellings.trimmed('v')} LIMIT 1", self._categories.cell):
                self._text = self._categories.cell  # Saves trimming in each scan below.
            if re.fullmatch(spellings.HEX_ID, first) and self._are_hex_ids(expected=hex_ids):
                return self._categories
            if numbers := self._numbers(bool(layout and layout.decimal_comma)):
                return self._numbers_or_ids(numbers, exact)
        if spellings.MAYBE_DATE.match(first) and (times := self._times()):
            return times
        if not _ID_NAME.search(self._name):
            self._check_mixture()
        return self._categories

    def why_unwanted(self, reading: ColumnSql) -> str | None:
        """Recognises what exports add: an empty column after a last delimiter, and a data frame's index."""
        ((rows, present),) = self._select(f"count(*), count({reading.value})", cell=reading.cell)
        if not present:
            return "no values"
        if reading.kind != "numeric" or not self._describe(reading).whole:
            return None
        distinct = self._select(f"count(DISTINCT {reading.value})", cell=reading.cell)[0][0]
        return "numbers the rows" if distinct == rows else None

    def _are_lists(self) -> bool:
        return self._any("starts_with(v, '[')") and self._all("TRY_CAST(v AS VARCHAR[]) IS NOT NULL")

    def _as_written(self, *, trim: bool) -> ColumnSql:
        """A model's own string input gets what a request would hold, so "NA" and "007" stay."""
        if self._type in _FLOAT_TYPES:
            return self._categories
        return ColumnSql("categorical", self._text if trim else f"{self._field}::VARCHAR", "nullif(v, '')")

    def _are_hex_ids(self, *, expected: bool) -> bool:
        """12345e67 is a number too, so this is asked first."""
        suspected = expected or self._any("contains(v, 'e') OR contains(v, 'E')")
        return suspected and self._all(f"regexp_full_match(v, '{spellings.HEX_ID}')")

    def _numbers(self, decimal_comma: bool) -> ColumnSql | None:
        form = next((form for form in spellings.number_forms(decimal_comma) if self._all(form.test)), None)
        if form is None or self._any(spellings.ZERO_PADDED):
            return None
        if form.note:
            self.notes.append(f"Read {self._name!r} as numbers with {form.note}.")
        return ColumnSql("numeric", self._text, form.value)

    def _describe(self, reading: ColumnSql) -> _NumberSummary:
        (row,) = self._database.execute(
            f"""SELECT bool_and(x = trunc(x)), min(x), max(x)
            FROM (SELECT {reading.value} AS x FROM (SELECT {reading.cell} AS v FROM {self._relation}))
            WHERE isfinite(x)"""
        ).fetchall()
        return _NumberSummary(*row)

    def _numbers_or_ids(self, reading: ColumnSql, exact: bool) -> ColumnSql:
        """IDs are whole numbers with an ID's name, or with more digits than a float keeps."""
        numbers = self._describe(reading)
        if not numbers.whole:
            return reading
        if _ID_NAME.search(self._name):
            return self._categories
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self._name).lower())
        largest = max(-numbers.least, numbers.most)
        if any(map(_TIME_WORD.fullmatch, words)) and largest < _NANOSECONDS_IN_2100 and not exact:
            return reading
        if largest >= 2**53 and (largest <= 2**64 or self._all(spellings.DIGITS)):
            return self._categories
        return reading

    def _times(self) -> ColumnSql | None:
        iso = [spellings.ISO_TIME] if self._all(spellings.ISO_TIME.test) else []
        fitting = iso or [form for form in spellings.OTHER_TIMES if self._all(form.test)]
        year_first = not iso and self._all(spellings.YEAR_FIRST.test)
        if year_first and fitting:
            # 31-12-24 fits both ways. Read wrongly, its days become years, and spread over decades.
            spans = [self._span(form) for form in (spellings.YEAR_FIRST, *fitting)]
            if spans[0] < 2 * min(spans[1:]):
                raise self._ambiguous("year first or year last")
        elif year_first:
            fitting = [spellings.YEAR_FIRST]
        if not fitting:
            self.notes.append(
                f"{self._name!r} looks like dates, but not all in one known form: it is categorical."
            )
            return None
        if len(fitting) > 1 and self._any(f"{fitting[0].value} <> {fitting[-1].value}"):
            raise self._ambiguous("day first or month first")
        if self._any(spellings.in_unclear_century(fitting[0])):
            raise self._ambiguous("in this century or the last, as their years have two digits")
        if fitting[0].note:
            self.notes.append(f"Read {self._name!r} as dates with {fitting[0].note}.")
        return ColumnSql("time", self._text, fitting[0].value)

    def _span(self, form: spellings.Form) -> float:
        return self._select(f"max({form.value}) - min({form.value})")[0][0]

    def _ambiguous(self, choices: str) -> InputError:
        return InputError(
            f"The dates in {self._name!r} could be {choices}. Write them like 2024-12-31, "
            "or name the column in `drop` or `categorical`."
        )

    def _check_mixture(self) -> None:
        """One stray word must not turn a measurement into thousands of categories unnoticed."""
        start = f"SELECT {self._field}::VARCHAR AS v FROM {self._relation} WHERE v <> '' LIMIT {_SAMPLE_ROWS}"
        written = self._database.execute(f"SELECT DISTINCT v FROM ({start})").fetchall()
        sample = {spellings.category_text(text) for (text,) in written} - {""}
        if 2 * sum(bool(re.fullmatch(spellings.NUMBER_LIKE, text)) for text in sample) <= len(sample):
            return
        is_word = f"NOT regexp_full_match(level, '{spellings.NUMBER_LIKE}')"
        levels = f"""SELECT DISTINCT {spellings.CATEGORY} AS level
            FROM (SELECT {self._field}::VARCHAR AS v FROM {self._relation})"""
        counts = f"SELECT count(level), count(*) FILTER ({is_word}) FROM ({levels})"
        ((distinct, words),) = self._database.execute(counts).fetchall()
        if words and distinct > 11 * words:
            query = f"SELECT level FROM ({levels}) WHERE {is_word} ORDER BY level LIMIT 3"
            examples = [word for (word,) in self._database.execute(query).fetchall()]
            raise InputError(
                f"The column {self._name!r} holds numbers and also text, such as {listing(examples)}. Empty "
                "those cells, remove any second header or row of totals, or name the column in "
                "`categorical` or `drop`."
            )
        self.notes.append(f"{self._name!r} is categorical: it holds zero-padded codes, or not only numbers.")

    def _all(self, test: str) -> bool:
        """Whether every value that is present passes."""
        return not self._any(
            f"CASE WHEN v IS NOT NULL AND NOT coalesce({test}, false) THEN {spellings.PRESENT} END"
        )

    def _any(self, test: str) -> bool:
        return bool(self._select("1", f"WHERE {test} LIMIT 1"))

    def _select(self, what: str, rest: str = "", cell: str | None = None) -> list[tuple[Any, ...]]:
        """Queries `v`, which is the trimmed text unless `cell` is given."""
        cells = f"SELECT {cell or self._text} AS v FROM {self._relation}"
        return self._database.execute(f"SELECT {what} FROM ({cells}) {rest}").fetchall()
