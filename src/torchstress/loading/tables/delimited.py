"""The table within a delimited text file. pandas parses it; this finds it among titles, totals and empty rows."""

import csv
import io
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from torchstress.core.errors import InputError, TorchstressWarning
from torchstress.loading.encodings import decode_text
from torchstress.loading.tables.numbers import needs_decimal_point

# The comma is last: it loses a tie, since it may be a decimal mark.
_SEPARATORS = ";\t|,"
_LINES_TO_JUDGE = 50
_ROW_INDEX = re.compile(r"|Unnamed: 0(\.\d+)*|__index_level_\d+__")
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|average|avg|mean|mittelwert)( \(.*\))?:?", re.IGNORECASE)
_FIGURE = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)
# Before 3.1, pandas rounds the last digit otherwise than Python unless it is told not to.
_EXACT = {"float_precision": "round_trip"} if tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1) else {}


def is_row_index(name: str) -> bool:
    """Whether a column is the row index that pandas and R write. In a sorted table it gives the label away."""
    return bool(_ROW_INDEX.fullmatch(name))


def split_cells(
    data: bytes, source: object, known: Collection[str] = (), *, numbers: bool = False, whole_rows: bool = False
) -> tuple[pd.DataFrame, str]:
    """Stripped text cells indexed by line number, and the separator. A `known` lower-case name marks the header.

    With `numbers`, a column that has only one reading comes as integers or floats. With `whole_rows`, a row with too
    few cells is refused; otherwise its last ones are empty.
    """
    text = decode_text(data).rstrip("\0")
    # A few stray NULs do no harm, unless they stand where digits were.
    has_holes = "\0" in text and (text.count("\0") > 8 or re.search(r"[\d.]\x00+[\d.]", text))
    if has_holes or data.startswith((b"PK\x03\x04", b"\x80")):  # a workbook, a pickle
        raise InputError(f"{source} is neither text nor Parquet, or is damaged. Save the table as CSV or Parquet.")
    text = text.replace("\0", "")
    if stated := re.match(r'"?sep=(.)"?[,;\t]*\n', text, re.IGNORECASE):
        text = text[stated.end() - 1 :]
    separator = stated[1] if stated else max(_SEPARATORS, key=lambda mark: _regular_rows(text, mark))
    filled = ((line, cells) for line, cells in _rows(text, separator) if any(cells))
    top = dict(itertools.islice(filled, _LINES_TO_JUDGE))
    header_line = _header_line(top, known, source)
    names, below = top[header_line], [cells for line, cells in top.items() if line > header_line]
    body = "".join(text.split("\n", header_line)[header_line:]).rstrip(f"\n {separator}")
    width = max(map(len, [names, *below]))

    frame = _parse(body, separator, width, source, header_line, dtype=None if numbers else str)
    if numbers:
        pointed = {at for cells in below for at, cell in enumerate(cells) if "." in cell and needs_decimal_point(cell)}
        may_be_total = _TOTAL.search(body[body.rfind("\n") + 1 :])
        if again := [at for at, kind in enumerate(frame.dtypes) if may_be_total or _doubtful(kind, at in pointed)]:
            frame[again] = _parse(body, separator, frame.shape[1], source, header_line, usecols=again, dtype=str)
    frame = _data_rows(frame, body, separator, source, header_line)

    names = [*itertools.dropwhile(lambda name: not name, names[::-1])][::-1]
    for at in range(1, frame.shape[1]):
        if (at >= len(names) or not names[at]) and (used := frame[at] != "").any():
            raise InputError(
                f"{source}, line {used.idxmax()}: {at + 1} values for {len(names)} column names. "
                f"Put quotes around any value that holds {separator!r}."
                if at >= len(names)
                else f"{source}: column {at + 1} has values but no name on line {header_line}. Name it."
            )
    if whole_rows and (frame[len(names) - 1] == "").any():
        for line, cells in _rows(text, separator):
            if len(cells) < len(names) and line in frame.index:
                raise InputError(
                    f"{source}, line {line}: {len(cells)} values for {len(names)} column names, so it is cut short or "
                    f"its values have moved. Keep the {separator!r} before each missing value."
                )
    named = [at for at, name in enumerate(names) if not is_row_index(name)]
    if len(named) > 1 and all(frame[at].dtype.kind == "O" for at in named):
        again = (frame[named[1:]] == [names[at] for at in named[1:]]).all(axis=1)
        if (again := again & frame[named[0]].str.lstrip("\ufeff").eq(names[named[0]])).any():
            raise InputError(f"{source}, line {again.idxmax()} repeats the column names. Remove that line.")
    return frame[named].set_axis([names[at] for at in named], axis=1), separator


def _doubtful(kind: Any, has_point: bool) -> bool:
    """Whether a column that pandas read as `kind` must be read as text: 1.500 may be fifteen hundred."""
    return not (kind == np.int64 or isinstance(kind, pd.StringDtype) or (kind == np.float64 and has_point))


def _parse(body: str, separator: str, width: int, source: object, header_line: int, **options: Any) -> pd.DataFrame:
    """One row for each record of `body`, empty ones included, in columns numbered from 0."""
    data = io.BytesIO(f"{separator.join(f'c{at}' for at in range(width))}\n{body}\n".encode())
    strictly = {"engine": "c", "index_col": False, "na_filter": False, "skip_blank_lines": False, "low_memory": False}
    try:
        frame = pd.read_csv(data, sep=separator, skipinitialspace='"' in body, **strictly, **_EXACT, **options)
    except (ValueError, OverflowError) as error:
        if (wider := re.search(r"saw (\d+)", str(error))) and width < int(wider[1]) < 2 * width + 16:
            return _parse(body, separator, int(wider[1]), source, header_line, **options)  # they may be empty
        reason = re.sub(r"(row|line) (\d+)", lambda m: f"line {header_line + int(m[2]) - (m[1] == 'line')}", str(error))
        raise InputError(
            f"{source} is not a readable table ({reason.rpartition('C error: ')[2].strip()}). Look for a quote that is "
            'not closed: a value that starts with " must be put in quotes, with its own quotes doubled.'
        ) from None
    return frame.set_axis([int(name[1:]) for name in frame.columns], axis=1)


def _data_rows(frame: pd.DataFrame, body: str, separator: str, source: object, header_line: int) -> pd.DataFrame:
    """`frame` stripped and indexed by line, without empty rows and a closing total."""
    words = [at for at, kind in enumerate(frame.dtypes) if kind.kind not in "if"]
    lines = frame.index = header_line + 1 + np.arange(len(frame))
    if '"' in body and len(frame) <= body.count("\n"):
        breaks = np.array([frame[at].str.count("\n") for at in words], int).reshape(len(words), len(frame))
        lines = frame.index = lines + breaks.sum(0).cumsum()
        for place, row in zip(*breaks.nonzero(), strict=True):
            if _holds_rows(frame, row, words[place], separator):
                raise InputError(
                    f"{source}: a quote on line {lines[row] - breaks[:, row].sum()} is closed only on line "
                    f"{lines[row]}, so the rows between would be one value. Remove those quotes, or double them."
                )
    for at in words:
        frame[at] = frame[at].str.strip()
    if len(words) == frame.shape[1]:  # else a column of numbers shows that no row is empty
        frame = frame[(frame != "").any(axis=1)]
        last = next(filter(None, frame.iloc[-1])) if len(frame) else ""
        if _TOTAL.fullmatch(last):
            where, filled = f"{source}, line {frame.index[-1]}: the row {last!r}", (frame[-2:] != "").sum(axis=1)
            if filled.iloc[-1] >= filled.iloc[0]:  # the word alone makes no total, since `sum` is also a program
                raise InputError(f"{where} may be a total. Remove it, or move it up if it is a sample.")
            message = f"{where} was taken for a total and left out."
            warnings.warn(message, TorchstressWarning, stacklevel=5)
            frame = frame.iloc[:-1]
    if not len(frame):
        raise InputError(f"{source} has no data rows under its column names. Export it again.")
    return frame


def _holds_rows(frame: pd.DataFrame, row: int, column: int, separator: str) -> bool:
    """Whether a value of several lines is rather rows of the table, between two stray quotes."""
    if frame.iat[row, column].count(separator) < frame.shape[1] - 1:
        return False
    own = [str(cell) for cell in frame.iloc[row]]

    def fits(at: int, cell: str) -> bool:
        return bool(_FIGURE.fullmatch(cell.strip()) if _FIGURE.fullmatch(own[at]) else frame[at][:999].eq(cell).any())

    lines = [cells for line in separator.join(own).split("\n") if len(cells := line.split(separator)) == len(own)]
    return sum(any(at != column and cell and fits(at, cell) for at, cell in enumerate(cells)) for cells in lines) > 1


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The first rows by their line, lazily. What cannot be split is left for pandas to refuse."""
    reader = csv.reader((line[0] for line in re.finditer(r".*\n|.+", text)), delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):
        for cells in reader:
            yield reader.line_num, list(map(str.strip, cells))


def _regular_rows(text: str, separator: str) -> int:
    widths = Counter(len(cells) for _, cells in itertools.islice(_rows(text, separator), _LINES_TO_JUDGE))
    return max((count for width, count in widths.items() if width > 1), default=0)


def _header_line(rows: dict[int, list[str]], known: Collection[str], source: object) -> int:
    """The first row that is about as full as the data: titles and group names leave most cells empty."""
    if len(rows) < 2:
        raise InputError(f"{source} has no data rows, or a quote that is not closed. Give names and a row per sample.")
    filled = {line: sum(map(bool, cells)) for line, cells in rows.items()}
    usual = max(Counter(filled.values()).items(), key=lambda item: (item[1], item[0]))[0]
    for line, cells in rows.items():
        if known and (any(cells[1:]) or usual < 2) and any(cell.lower() in known for cell in cells):
            return line
    if usual < 2:
        raise InputError(f"{source} has a single column. Separate the values with commas, semicolons or tabs.")
    line = next(line for line, count in filled.items() if count + (rows[line][0] == "") >= usual)
    names = [name for name in rows[line] if name]
    numeric = [name for name in names if _FIGURE.fullmatch(name)]
    # pandas names columns 0, 1, 2, ...; any other numbers are data.
    counted = all(name.isdecimal() for name in numeric) and len(set(numeric)) == len(numeric) < len(names)
    if 2 * len(numeric) > len(names) and not counted:
        raise InputError(f"{source}, line {line}: numbers where column names should be. Name every column above it.")
    if any(above < line and 2 * count > usual for above, count in filled.items()):
        message = f"{source}: line {line} was taken for the column names, and the lines above it for titles."
        warnings.warn(message, TorchstressWarning, stacklevel=5)
    return line
