"""Read the text field of each record in a JSON, CSV, Parquet or Arrow file."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, count, repeat
from typing import IO, Any

from zoo.data.file import File
from zoo.data.opening import open_bytes, open_text
from zoo.errors import suggest

MAX_RECORD = 1 << 28  # characters in one record of JSON or CSV, which is parsed whole
STEP = 1 << 16  # characters of a JSON array to read at once
ROWS = 256  # to convert at once
SEPARATORS = ",;\t|"
QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
NOT_BLANK = re.compile(r"\S")

Value = tuple[str, int, Any]  # a record's place, as a unit and a number, and its text field


def values(file: File, field: str) -> Iterator[Value]:
    read = {"jsonl": _json, "csv": _csv, "parquet": _parquet, "arrow": _arrow}[file.kind]
    return read(file, field)


def _no_field(field: str, fields: Iterable[str]) -> str:
    return f"there is no field '{field}' (data.text_field). {suggest(field, fields)}"


def _lines(file: File, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, MAX_RECORD), ""), 1):
        if len(line) == MAX_RECORD:
            raise file.error(f"longer than {MAX_RECORD:,} characters.", f"line {number}")
        yield line


def _json(file: File, field: str) -> Iterator[Value]:
    with open_text(file) as text:
        is_array = text.read(STEP).lstrip().startswith("[")
    unit, records = ("record", _json_array) if is_array else ("line", _json_lines)
    with open_text(file) as text:
        for number, record in records(file, text):
            if not isinstance(record, dict):
                problem = f"expected an object with the field '{field}' (data.text_field)."
                raise file.error(problem, f"{unit} {number}")
            if field not in record:
                raise file.error(_no_field(field, record), f"{unit} {number}")
            yield unit, number, record[field]


def _json_lines(file: File, text: IO[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(_lines(file, text), 1):
        if line.isspace():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            problem = f"not one JSON object on one line ({getattr(error, 'msg', error)})."
            raise file.error(problem, f"line {number}") from error
        yield number, record


def _json_array(file: File, text: IO[str]) -> Iterator[tuple[int, Any]]:
    """The items of one array, which is never in memory as a whole."""
    array, number = _Buffer(text), 1
    try:
        array.take("[")
        mark = array.take("]") if array.peek() == "]" else ","
        while mark == ",":
            yield number, array.take_value()
            number += 1
            mark = array.take(",]")
        if array.peek():
            raise ValueError("more follows its end")
    except UnicodeDecodeError:
        raise
    except (ValueError, RecursionError) as error:
        problem = f"the JSON array is broken ({getattr(error, 'msg', error)})."
        raise file.error(problem, f"record {number}") from error


class _Buffer:
    """JSON text that is read as it is parsed."""

    def __init__(self, text: IO[str]) -> None:
        self._text, self._held, self._at = text, "", 0
        self._decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """The next character that is not blank, or none at the end."""
        while not (mark := NOT_BLANK.search(self._held, self._at)):
            self._at = len(self._held)
            if not self._read_more():
                return ""
        self._at = mark.start()
        return mark[0]

    def take(self, marks: str) -> str:
        if not (mark := self.peek()) or mark not in marks:
            raise ValueError(f"expected {' or '.join(map(repr, marks))}")
        self._at += 1
        return mark

    def take_value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = self._decode(self._held, self._at)
                return value
            except json.JSONDecodeError:  # broken, or only cut short
                if len(self._held) - self._at >= MAX_RECORD or not self._read_more():
                    raise

    def _read_more(self) -> bool:
        rest = self._held[self._at :]
        more = self._text.read(max(STEP, len(rest)))  # doubling keeps a long record's cost linear
        self._held, self._at = rest + more, 0
        return bool(more)


def _csv(file: File, field: str) -> Iterator[Value]:
    # Not pyarrow's reader, which fails on a row longer than its blocks.
    csv.field_size_limit(MAX_RECORD)
    with open_text(file) as text:
        lines = _lines(file, text)
        blank, header = next(((n, line) for n, line in enumerate(lines) if line.strip()), (0, ""))
        if not header:
            return
        # The separator is the one that gives the header the field: spreadsheets vary in theirs.
        separators = sorted(SEPARATORS, key=lambda each: file.suffix == ".tsv" and each != "\t")
        headers = {each: next(csv.reader([header], delimiter=each)) for each in separators}
        headers = {each: [name.strip() for name in names] for each, names in headers.items()}
        separator = next((each for each, names in headers.items() if field in names), None)
        if separator is None:
            names = max(headers.values(), key=len)
            raise file.error(_no_field(field, names), f"line {blank + 1}")
        columns, column = len(headers[separator]), headers[separator].index(field)
        if separator == "\t" and columns > 1 and _one_line_a_row(file, columns):
            for number, line in enumerate(lines, blank + 2):
                if line.strip():
                    yield "line", number, _unquoted(line.rstrip("\n").split("\t")[column])
            return
        spaced = f"{separator} " in header
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
        try:
            for row in rows:
                if not any(map(str.strip, row)):
                    continue
                if len(row) != columns:
                    raise csv.Error(f"{len(row)} fields, where the header has {columns}")
                yield "line", blank + 1 + rows.line_num, row[column]
        except csv.Error as error:
            problem = f"not a row of CSV ({error}). Put text in double quotes."
            raise file.error(problem, f"line {blank + 1 + rows.line_num}") from error


def _one_line_a_row(file: File, columns: int) -> bool:
    """If so, a TSV is split at tabs alone. In `csv`, a stray quote would swallow later rows."""
    with open_text(file) as text:
        return all(line.count("\t") == columns - 1 for line in _lines(file, text) if line.strip())


def _unquoted(field: str) -> str:
    quoted = QUOTED.fullmatch(field)
    return quoted[1].replace('""', '"') if quoted else field


def _parquet(file: File, field: str) -> Iterator[Value]:
    import pyarrow.parquet

    with open_bytes(file) as stream:
        # With these settings, memory does not depend on the size of a row group.
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 22, pre_buffer=False)
        batches = table.iter_batches(ROWS, columns=[field], use_threads=False)
        yield from _column(file, field, table.schema_arrow, batches)


def _arrow(file: File, field: str) -> Iterator[Value]:
    import pyarrow.ipc

    with open_bytes(file) as stream:
        has_footer = stream.read(6) == b"ARROW1"  # Feather; the datasets library writes streams
    with open_bytes(file) as stream:
        if has_footer:
            table = pyarrow.ipc.open_file(stream)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = table = pyarrow.ipc.open_stream(stream)
        yield from _column(file, field, table.schema, batches)


def _column(file: File, field: str, schema: Any, batches: Iterable[Any]) -> Iterator[Value]:
    if field not in schema.names:
        raise file.error(_no_field(field, schema.names))
    columns = (batch.column(field) for batch in batches)
    pieces = (column[at : at + ROWS] for column in columns for at in range(0, len(column), ROWS))
    return zip(repeat("row"), count(1), chain.from_iterable(each.to_pylist() for each in pieces))
