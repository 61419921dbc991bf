"""Finds the delimiter, the header and the first row of a text table, from its first lines.

DuckDB's own detection skips whatever does not fit its guess, so it is switched off and told the layout.
"""

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular._parts import Part
from tf_labelguard.tabular._table import listing

DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "vertical bars"}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_SAMPLE_CHARACTERS = 1 << 22
_SAMPLE_RECORDS = 500
_Records = list[list[str]]


class Layout(NamedTuple):
    delimiter: str
    names: list[str]  # As written, so perhaps empty or repeated.
    skip: int  # Records before the first row.
    skip_lines: int
    decimal_comma: bool
    hex_ids: list[str]  # The columns that are expected to hold them.


def find_layout(part: Part, columns: Sequence[str] | None, notes: list[str]) -> Layout:
    path = part.path
    with part.copy.open(encoding="utf-8") as file:
        sample = file.read(_SAMPLE_CHARACTERS) + file.readline()
    delimiter = max(DELIMITERS, key=lambda mark: _fit(_parse(sample, mark)[0]))
    records, lines_above = _parse(sample, delimiter)
    if not any(map(any, records)):
        raise InputError(f"{path} has no readable row. Check that it is not empty and its quotes are closed.")
    _refuse_other_separator(path, records)
    start = _first_record(records, headed=columns is None)
    first, *body = filter(any, records[start:])
    notes.append(f"Fields are separated by {DELIMITERS[delimiter]}.")
    if skipped := lines_above[start]:
        notes.append(f"Skipped {skipped} title, comment or blank line(s) above the table.")

    names = first if columns is None else list(columns)
    if columns is None and _is_data(first, body):
        raise InputError(
            f"{path} seems to have no header: line {skipped + 1} looks like data. "
            f"Name its {len(first)} columns with `columns`."
        )
    if len(first) != len(names):
        raise InputError(
            f"`columns` has {len(names)} names, but line {skipped + 1} of {path} has "
            f"{len(first)} fields. Give one name for each field."
        )
    if first != names and _is_header(first, body):
        raise InputError(f"{path} already has a header: {listing(first, 5)}. Leave out `columns`.")
    if first == names:
        start += 1
    # Criteo's raw files have a label, 13 counts and 26 hex IDs, some of which have only digits.
    hex_ids = names[14:] if columns and delimiter == "\t" and len(names) == 40 else []
    return Layout(delimiter, names, start, lines_above[start], _has_decimal_commas(body, delimiter), hex_ids)


def explain_failure(part: Part, layout: Layout) -> InputError:
    """Says which line DuckDB refused. Its own message quotes the row, label and all."""
    width, line = len(layout.names), layout.skip_lines
    with part.copy.open(encoding="utf-8") as file:
        rows = islice(file, line, None)
        reader = csv.reader(rows, delimiter=layout.delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                if cells and len(cells) != width:
                    fault = (
                        f"has {len(cells)} field(s), but the table has {width} columns. Mend or remove that "
                        f"line; put values with {DELIMITERS[layout.delimiter]} in double quotes."
                    )
                    break
                line = layout.skip_lines + reader.line_num
            else:
                return InputError(f"Cannot parse {part.path}. Export it as standard CSV, or as Parquet.")
        except csv.Error:
            fault = (
                "has a quote that is not closed where its field ends. Close it, and write a quote inside a "
                'value as "".'
            )
        file.seek(0)
        if '\\"' in next(islice(file, line, None), ""):
            fault = (
                "escapes a quote with a backslash. Export it with doubled quotes (in Spark, escape='\"'), "
                "or as Parquet."
            )
    return InputError(f"Line {line + 1:,} of {part.path} {fault}")


def _parse(sample: str, delimiter: str) -> tuple[_Records, list[int]]:
    """The first records, and the number of lines above each, and above the one after them."""
    reader = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
    records, lines_above = [], [0]
    with contextlib.suppress(csv.Error):  # A huge field ends the sample; DuckDB judges the rest.
        for cells in islice(reader, _SAMPLE_RECORDS):
            records.append([cell.strip() for cell in cells])
            lines_above.append(reader.line_num)
    return records, lines_above


def _refuse_other_separator(path: Path, records: _Records) -> None:
    """Names the cause when a table's lines did not split, which would otherwise read as one column."""
    lines = [",".join(record) for record in records if any(record)]
    if len(lines) < 2 or 2 * _usual_width(records)[1] >= len(lines):
        return
    marks = [mark for mark in lines[0] if not mark.isalnum() and mark not in "_-."]
    if mark := next((mark for mark in marks if all(mark in line for line in lines)), None):
        raise InputError(
            f"The fields of {path} seem to be separated by {mark!r}. Save it with commas, tabs, semicolons "
            "or vertical bars between them, or as Parquet."
        )


def _usual_width(records: _Records) -> tuple[int, int]:
    """The commonest number of fields above one, and how many records have it."""
    widths = Counter(len(record) for record in records if len(record) > 1)
    return max(widths.items(), key=lambda item: (item[1], item[0]), default=(1, 0))


def _fit(records: _Records) -> tuple[int, int]:
    """How well a delimiter splits the sample. Decimal commas can split it evenly, but leave semicolons."""
    _, count = _usual_width(records)
    return count, -sum("\t" in cell or ";" in cell for record in records for cell in record)


def _first_record(records: _Records, headed: bool) -> int:
    """Skips what cannot be a header or a row: comments, lone titles, and a short block set off by a gap."""
    width, _ = _usual_width(records)
    filled = [index for index, record in enumerate(records) if any(record)]

    def is_preamble(index: int) -> bool:
        cells = records[index]
        used = sum(map(bool, cells))
        if len(cells) != width:
            if used == 1 or cells[0].startswith("#"):
                return True
        elif not headed:
            return False
        elif used == 1 and width > 2:
            return True
        block = [sum(map(bool, record)) for record in records[index : index + 10]]
        most = 2 if len(cells) < width else min(2, width - 2)
        return 0 in block and max(block[: block.index(0)]) <= most

    return next((index for index in filled[:20] if not is_preamble(index)), filled[0])


def _above_numbers(first: list[str], body: _Records) -> list[str]:
    """The filled cells of the first record whose columns go on with numbers."""
    columns = zip(first, *(cells for cells in body if len(cells) == len(first)), strict=True)
    return [
        top
        for top, *rest in columns
        if top and any(rest) and all(_NUMBER.fullmatch(cell) for cell in rest if cell)
    ]


def _is_header(first: list[str], body: _Records) -> bool:
    tops = _above_numbers(first, body)
    words = [top for top in tops if not _NUMBER.fullmatch(top)]
    return len(words) == len(tops) and len(set(words)) >= min(2, len(first))


def _is_data(first: list[str], body: _Records) -> bool:
    tops = _above_numbers(first, body)
    if tops and all(_NUMBER.fullmatch(top) for top in tops):
        counting = all(map(str.isdecimal, tops)) and all(int(a) + 1 == int(b) for a, b in pairwise(tops))
        if not (counting and len(tops) > 2):  # Columns called 0, 1, 2 or 2022, 2023, 2024.
            return True
    rows = [cells for cells in body if len(cells) == len(first) and cells != first]
    recurring = sum(any(cells[i] == top for cells in rows) for i, top in enumerate(first) if top.isalpha())
    return 2 * recurring > len(first)


def _has_decimal_commas(body: _Records, delimiter: str) -> bool:
    def seen(pattern: str) -> bool:
        number = re.compile(rf"[-+]?({pattern})")
        return any(number.fullmatch(cell) for cells in body for cell in cells)

    # Three digits after the mark could be a thousands group. Then only semicolons speak for the comma.
    point, comma = (seen(rf"\d+[{mark}](\d\d?|\d{{4,}})|0[{mark}]\d+") for mark in ".,")
    both_marks = seen(r"\d{1,3}(\.\d{3})+,\d+")
    by_delimiter = (delimiter == "\t" and comma) or (delimiter == ";" and seen(r"\d+,\d+"))
    return not point and (both_marks or by_delimiter)
