"""How files spell numbers, dates and missing values, as DuckDB expressions over the text `v`."""

import re
import unicodedata
from typing import NamedTuple

_MISSING_WORDS = ("", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", r"\N")
_MISSING = ", ".join(f"'{word}'" for word in _MISSING_WORDS)
# Among numbers or dates these are gaps too; among words they may be categories.
_GAPS = f"{_MISSING}, 'None', 'none', 'na', '-', '--', '.', '\N{EN DASH}', '\N{EM DASH}'"

# A category has one text, in a file and in a request: without blanks around it, in NFC, and 1 for 1.0.
PADDING = " \t\n\r\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
WHOLE_NUMBER = r"^(-?[0-9]+)\.0+$"


def category_text(text: str) -> str:
    """What `CATEGORY` makes of a text, with "" for missing."""
    clean = unicodedata.normalize("NFC", text.strip(PADDING))
    return "" if clean in _MISSING_WORDS else re.sub(WHOLE_NUMBER, r"\1", clean)


def trimmed(text: str) -> str:
    """Trimming several characters is slow, so text that starts and ends in visible ASCII is spared it."""
    return f"CASE WHEN regexp_full_match({text}, '{_BARE}') THEN {text} ELSE trim({text}, '{PADDING}') END"


_BARE = "[!-~]([ -~]*[!-~])?"
_CLEAN = f"nfc_normalize(trim(v, '{PADDING}'))"
CATEGORY = rf"""CASE WHEN v IS NULL OR v IN ({_MISSING}) THEN NULL
    WHEN regexp_full_match(v, '{_BARE}') AND NOT contains(v, '.0') THEN v
    WHEN {_CLEAN} NOT IN ({_MISSING}) THEN regexp_replace({_CLEAN}, '{WHOLE_NUMBER}', '\1') END"""

# The rest take `v` trimmed.
PRESENT = f"v NOT IN ({_GAPS})"
ZERO_PADDED = "CASE WHEN starts_with(v, '0') THEN regexp_full_match(v, '0[0-9]{2,}') END"
DIGITS = r"regexp_full_match(v, '[+-]?[0-9]+(\.0+)?')"

HEX_ID = "[0-9a-f]{8,}|[0-9A-F]{8,}"
NUMBER_LIKE = r"[-+]?[\d.,]*\d([eE][-+]?\d+)?"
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
    value = f"epoch(try_strptime(v, {[day + clock for day in days for clock in clocks]}))"
    version = r"regexp_full_match(v, '\d+\.\d+\.\d{1,3}')"  # 1.2.10 is not a date.
    return Form(f"{value} IS NOT NULL AND NOT {version}", value, note)


def in_unclear_century(form: Form) -> str:
    """Whether `v` has a year from 40 to 68, which is read as 2040 to 2068, but may be a year of birth."""
    year = f"year(to_timestamp({form.value}))"
    return f"{year} >= 2040 AND NOT contains(v, {year}::VARCHAR)"


_ISO = "epoch(TRY_CAST(v AS TIMESTAMPTZ))"
_YEARS = ("%y", "%Y")  # Two digits first: %Y would read 24 as the year 24.
ISO_TIME = Form(rf"regexp_matches(v, '^\s*\d{{4}}') AND {_ISO} IS NOT NULL", _ISO, "")
OTHER_TIMES = [
    _dated([f"%d{mark}%m{mark}{year}" for mark in "/.-" for year in _YEARS], "the day first"),
    _dated([f"%m{mark}%d{mark}{year}" for mark in "/-" for year in _YEARS], "the month first"),
    _dated(["%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"], ""),
]
YEAR_FIRST = _dated([*(f"%y{mark}%m{mark}%d" for mark in "/.-"), "%y-%b-%d"], "the year first")
