"""The rows of a CSV, TSV, JSON Lines or Parquet file, or of a DataFrame. Every cell stays as it was typed."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
lazy from pyarrow import parquet

from vqa.data.files import read_text
from vqa.data.images import IMAGE_SUFFIXES
from vqa.data.readers.source import head
from vqa.runtime.errors import VqaError

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
_MOST_TITLE_LINES = 50
_NESTED = re.compile(r'\[\s*\{"[^\]]*\]')
_PICTURE = re.compile(rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})\W*$", re.IGNORECASE)

Rows = list[tuple[str, dict[str, Any]]]  # under one header: where each row is, and its cells by column


class Twice:
    """The cell of a column whose name occurs twice."""


def column(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip('\ufeff" \t\r\n').lower())


def _is_header(cells: Iterable[str]) -> bool:
    return {"image", "question"} <= set(map(column, cells))


def headers(path: Path) -> Iterator[set[str]]:
    """What may be a file's column names, from a quick look at its start."""
    if path.suffix.lower() == ".parquet":
        yield set(map(column, _parquet(path).schema_arrow.names))
        return
    for line in head(path).splitlines()[:_MOST_TITLE_LINES]:
        keys = (
            re.findall(r'"([^"]*)"\s*:', _NESTED.sub("", line.strip()[1:]))
            if line.lstrip().startswith("{")
            else []
        )
        yield set(map(column, keys or re.split(r"[,;\t|]", line))) - {""}


def obstacle(path: Path) -> str | None:
    """Why a file with the right columns holds no rows to read."""
    if path.suffix.lower() == ".parquet":
        fields = _parquet(path).schema_arrow
        inside = any("binary" in str(field.type) for field in fields if column(field.name) == "image")
        return (
            "Its pictures are inside it. Save them as files, and put their paths under image."
            if inside
            else None
        )
    lines = [line for line in head(path).splitlines() if re.search(r"\w", line)]
    return "It has a header and no rows." if len(lines) == 1 and "{" not in lines[0] else None


def _cells(names: Iterable[str], values: Iterable[Any]) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for name, value in zip(names, values, strict=False):
        cells[name] = Twice if name in cells else value.strip() if isinstance(value, str) else value
    return cells


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*"', cell) else cell


def _records(
    lines: list[str], separator: str, at: str, first: int
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Where each record is, its cells, and the lines that it took besides its first."""
    if separator == "\t" and len({line.count("\t") for line in lines if line.strip()}) == 1:
        # Each line is a whole row, so a quote that does not enclose a cell is text, such as an inch mark.
        for number, line in enumerate(lines, first):
            yield f"{at} {number}", list(map(_unquoted, line.split("\t"))), []
        return
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    while (start := reader.line_num) < len(lines):
        try:
            yield f"{at} {first + start}", next(reader), lines[start + 1 : reader.line_num]
        except csv.Error as error:
            raise VqaError(f"{at} {first + start}: {error}. {_QUOTES}") from error


_QUOTES = 'Check its quotes: put a cell that has one in quotes, and write that one twice, as "12""".'


def _delimited(path: Path) -> list[Rows]:
    lines = io.StringIO(read_text(path)).readlines()
    found = (
        (number, separator)
        for number, line in enumerate(islice(lines, _MOST_TITLE_LINES))
        for separator in ",\t;|"
        if _is_header(next(csv.reader([line[: 1 << 16]], delimiter=separator, skipinitialspace=True), []))
    )
    skipped, separator = next(found, (0, ""))
    if not separator:
        raise VqaError(f"{path} has no header line with the columns image and question. Add one.")
    parts: list[Rows] = []
    names: list[str] = []
    for where, values, further in _records(lines[skipped:], separator, f"{path}, line", skipped + 1):
        if any(len(value) < 16 and "question" in value.lower() for value in values):
            if _is_header(values):  # files that were joined end to end each have their own
                names = list(map(column, values))
                while not names[-1]:
                    names.pop()
                parts.append([])
                continue
            if column(_cells(names, values).get("question")) == "question":
                raise VqaError(f"{where}: this is another header, with no column image. Give it one.")
        if any(value.strip() for value in values[len(names) :]):
            raise VqaError(
                f"{where}: there are more cells than columns. Quote any cell that holds {separator!r}."
            )
        cells = _cells(names, values + [""] * len(names))
        for line in further:
            swallowed = _cells(names, line.split(separator))
            image = swallowed.get("image", "")
            asks = swallowed.get("question", "").endswith("?")
            if asks or (
                "question" in swallowed
                and (_PICTURE.search(image) or _shape(image) == _shape(cells["image"]))
            ):
                raise VqaError(f"{where}: a quote opens here and takes in the row of {image}. {_QUOTES}")
        parts[-1].append((where, cells))
    return parts


def _shape(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def parse_json(text: str) -> Any:
    return json.loads(text, parse_int=str, parse_float=str)


def _json_lines(path: Path) -> list[Rows]:
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line := line.strip("\ufeff \t\r"):
            where = f"{path}, line {number}"
            try:
                row = parse_json(line)
                rows.append((where, _cells(map(column, row.keys()), row.values())))
            except (ValueError, AttributeError, RecursionError) as error:
                raise VqaError(f"{where}: expected one JSON object on each line ({error}).") from error
    return [rows]


def _parquet(path: Path) -> Any:
    try:
        return parquet.ParquetFile(path)
    except pa.ArrowException as error:
        raise VqaError(f"{path} is not a Parquet file: {error}") from error


def _numbered(names: Iterable[object], rows: Iterable[Iterable[Any]], at: object) -> list[Rows]:
    columns = list(map(column, names))
    return [[(f"{at}, row {number}", _cells(columns, row)) for number, row in enumerate(rows, 1)]]


def _arrow(table: pa.Table, at: object) -> list[Rows]:
    columns = (c.to_numpy() if pa.types.is_floating(c.type) else c.to_pylist() for c in table.columns)
    return _numbered(table.column_names, zip(*columns, strict=True), at)


def _parquet_rows(path: Path) -> list[Rows]:
    file = _parquet(path)
    if reason := obstacle(path):
        raise VqaError(f"{path} cannot be read. {reason}")
    light = [f.name for f in file.schema_arrow if not re.search(r"binary|list<.*(float|double)", str(f.type))]
    return _arrow(file.read(light), path)


def of_frame(frame: Any) -> list[Rows]:
    """A pandas DataFrame, or anything that Arrow takes as a table."""
    if hasattr(frame, "itertuples"):  # its columns may mix types, which Arrow's may not
        levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
        # An index may hold a column, such as the splits that `concat` was given as keys.
        index = {
            level.name or f"index {n}": level for n, level in enumerate(levels) if level.name not in frame
        }
        columns = [*index.items(), *frame.items()]
        values = (
            [None if gap else v for v, gap in zip(c.to_numpy(), c.isna(), strict=True)] for _, c in columns
        )
        return _numbered((name for name, _ in columns), zip(*values, strict=True), "The DataFrame")
    try:
        return _arrow(pa.table(frame), "The DataFrame")
    except (TypeError, ValueError, AttributeError, pa.ArrowException) as error:
        raise VqaError(f"Questions must be a path or a DataFrame, not {type(frame).__name__}.") from error


def of_file(path: Path) -> list[Rows]:
    suffix = path.suffix.lower()
    if path.is_dir():
        raise VqaError(f"{path} is a folder. Name the table in it.")
    if suffix not in (*SUFFIXES, ".txt"):
        raise VqaError(
            f"{path} is no question set that vqa knows. Save it as CSV, TSV, JSON Lines or Parquet."
        )
    return {".parquet": _parquet_rows, ".jsonl": _json_lines, ".ndjson": _json_lines}.get(suffix, _delimited)(
        path
    )
