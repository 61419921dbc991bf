"""How files spell numbers, dates and missing values, as DuckDB expressions over the text `v`."""

import re
from typing import NamedTuple

_MISSING = r"'', '?', 'NA', 'N/A', 'n/a', '#N/A', '<NA>', 'NaN', 'nan', 'NaT', 'NULL', 'null', '\N'"
# Among numbers or dates these are gaps too; among words they may be categories.
_GAPS = f"{_MISSING}, 'None', 'none', 'na', '-', '--', '.', '\N{EN DASH}', '\N{EM DASH}'"

MISSING = f"({_MISSING})"
PRESENT = f"trim(v) NOT IN ({_GAPS})"
CATEGORY = "nfc_normalize(trim(v, ' \t\n\N{NO-BREAK SPACE}'))"
ZERO_PADDED = "CASE WHEN starts_with(v, '0') THEN regexp_full_match(v, '0[0-9]{2,}') END"

HEX_ID = "[0-9a-f]{8,}"
NUMBER_LIKE = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
MAYBE_NUMBER = re.compile(r"[\W\de]+|\W*(inf|infinity|nan)\s*", re.IGNORECASE)
MAYBE_DATE = re.compile(
    r"\s*(\d{1,4}[-/. ]+(\d\d?|[a-z]{3,9})[-/., ]+\d|[a-z]{3,9} \d\d?, \d{4})", re.IGNORECASE
)


class Form(NamedTuple):
    test: str  # Whether `v` is spelled this way.
    value: str  # Its value as a DOUBLE, or NULL.
    note: str


def number_forms(decimal_comma: bool) -> list[Form]:
    """The first form that fits a whole column is its form. The order settles 1,234 and 1.234."""
    cast = "TRY_CAST(v AS DOUBLE)"
    plain = Form(f"{cast} IS NOT NULL AND NOT contains(v, '_')", cast, "")  # DuckDB reads 1_2 as 12.
    point = _formatted(".", ",", "a decimal point, leaving out units and thousands separators")
    comma = _formatted(",", ".", "a decimal comma")
    if not decimal_comma:
        return [plain, point, comma]
    return [plain._replace(test=f"{plain.test} AND NOT contains(v, '.')"), comma, plain, point]


def _formatted(decimal: str, group: str, note: str) -> Form:
    space = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
    groups = f"{group}{space}''\N{RIGHT SINGLE QUOTATION MARK}"
    bare = f"replace(trim(regexp_replace(v, '[$€£¥%]', ''), '{space}'), '\N{MINUS SIGN}', '-')"
    bare = rf"regexp_replace({bare}, '^\((.*)\)$', '-\1')"  # An accountant's minus.
    pattern = (
        rf"[-+]?(\d+|[1-9]\d{{0,2}}([{groups}]\d{{2,3}})*[{groups}]\d{{3}})?([{decimal}]\d+)?([eE][-+]?\d+)?"
    )
    value = f"TRY_CAST(replace(regexp_replace({bare}, '[{groups}]', '', 'g'), '{decimal}', '.') AS DOUBLE)"
    return Form(f"regexp_full_match({bare}, '{pattern}') AND {value} IS NOT NULL", value, note)


def _dated(days: list[str], note: str) -> Form:
    clocks = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]
    value = f"epoch(try_strptime(trim(v), {[day + clock for day in days for clock in clocks]}))"
    version = r"regexp_full_match(trim(v), '\d+\.\d+\.\d{1,3}')"  # 1.2.10 is not a date.
    return Form(f"{value} IS NOT NULL AND NOT {version}", value, note)


_ISO = "epoch(TRY_CAST(v AS TIMESTAMPTZ))"
_YEARS = ("%y", "%Y")  # Two digits first: %Y would read 24 as the year 24.
ISO_TIME = Form(rf"regexp_matches(v, '^\s*\d{{4}}') AND {_ISO} IS NOT NULL", _ISO, "")
OTHER_TIMES = [
    _dated([f"%d{mark}%m{mark}{year}" for mark in "/.-" for year in _YEARS], "the day first"),
    _dated([f"%m{mark}%d{mark}{year}" for mark in "/-" for year in _YEARS], "the month first"),
    _dated(["%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"], ""),
]
