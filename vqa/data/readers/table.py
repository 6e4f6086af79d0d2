"""A user's own table: CSV, TSV, JSON Lines or Parquet. Every cell is kept as the text that was typed."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
lazy from pyarrow import parquet

from vqa.data.files import read_text
from vqa.data.questions import SPLITS, Question, as_text, require_question
from vqa.data.readers.source import Source
from vqa.errors import VqaError

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
COLUMNS = (
    "image",
    "question",
    "answer",
    "answers",
    "split",
    "question_id",
    "choices",
    "answer_type",
    "question_type",
)
_SPLIT_NAMES = {"training": "train", "validation": "val", "valid": "val", "dev": "val", "testing": "test"}
_MOST_TITLE_LINES = 50

Rows = Iterator[tuple[str, dict[str, Any]]]  # where each row is, and its cells by column


def source(path: Path) -> Source:
    return Source(path.stem, [path], partial(read, path))


def recognise(files: Sequence[Path]) -> Iterator[Source]:
    for file in files:
        if file.suffix.lower() in SUFFIXES and _has_questions(file):
            yield source(file)


def _has_questions(path: Path) -> bool:
    """A quick look at the header, so that other tables in an image folder are left alone."""
    if path.suffix.lower() == ".parquet":
        try:
            return _is_header(_parquet(path).schema_arrow.names)
        except VqaError:
            return False
    with path.open("rb") as file:
        lines = file.read(1 << 16).replace(b"\0", b"").decode("ascii", "ignore").splitlines()
    return any(_is_header(re.split(r"[,;\t|:{]", line)) for line in lines[:_MOST_TITLE_LINES])


def _column(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().strip('"').lower())


def _is_header(cells: Iterable[str]) -> bool:
    return {"image", "question"} <= set(map(_column, cells))


def _cells(names: Iterable[str], values: Iterable[Any], where: str) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for name, value in zip(map(_column, names), values, strict=False):
        if name in cells and name in COLUMNS:
            raise VqaError(f"{where}: there are two columns called {name}. Rename or remove one.")
        cells[name] = value.strip() if isinstance(value, str) else value
    return cells


def _delimited(path: Path) -> Rows:
    lines = io.StringIO(read_text(path)).readlines()
    headers = (
        (number, separator, cells)
        for number, line in enumerate(islice(lines, _MOST_TITLE_LINES))
        for separator in ",\t;|"
        if _is_header(
            cells := next(csv.reader([line[: 1 << 16]], delimiter=separator, skipinitialspace=True), [])
        )
    )
    skipped, separator, header = next(headers, (0, "", []))
    if not header:
        raise VqaError(f"{path} has no header line with the columns image and question. Add one.")
    while not header[-1].strip():
        header.pop()
    reader = csv.reader(lines[skipped + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {skipped + reader.line_num + 2}"
        try:
            values = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise VqaError(f'{where}: {error}. Check its quotes: inside quotes, write " twice.') from error
        if any(value.strip() for value in values[len(header) :]):
            raise VqaError(
                f"{where}: there are more cells than columns. Quote any cell that holds {separator!r}."
            )
        if not _is_header(values):  # files joined end to end repeat it
            yield where, _cells(header, values + [""] * len(header), where)


def _parse_json(text: str) -> Any:
    return json.loads(text, parse_int=str, parse_float=str)


def _json_lines(path: Path) -> Rows:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            where = f"{path}, line {number}"
            try:
                row = _parse_json(line)
                yield where, _cells(row.keys(), row.values(), where)
            except (ValueError, AttributeError, RecursionError) as error:
                raise VqaError(f"{where}: expected one JSON object on each line ({error}).") from error


def _parquet(path: Path) -> Any:
    try:
        return parquet.ParquetFile(path)
    except pa.ArrowException as error:
        raise VqaError(f"{path} is not a Parquet file: {error}") from error


def _parquet_rows(path: Path) -> Rows:
    file = _parquet(path)
    table = file.read([name for name in file.schema_arrow.names if _column(name) in COLUMNS])
    for number, row in enumerate(table.to_pylist(), 1):
        yield f"{path}, row {number}", _cells(row.keys(), row.values(), str(path))


def _text(value: Any, column: str, where: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise VqaError(f"{where}: {column} must be one piece of text, not a {type(value).__name__}.")
    return "" if value is None or value != value else as_text(value)  # NaN is how pandas leaves a gap


def _list(value: Any, column: str, where: str) -> list[str]:
    """A real list, a list written as JSON or Python, or text divided by | or ;."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        try:
            value = _parse_json(value)
        except ValueError, RecursionError:
            try:
                # NumPy prints ['a' 'b'], which Python would read as one string.
                value = ast.literal_eval(re.sub(r"""(['"])\s+(['"])""", r"\1, \2", value))
            except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
                raise VqaError(f'{where}: cannot read {column}. Write it as ["a", "b"] or a|b.') from None
    elif isinstance(value, str):
        if "," in value and not re.search("[|;]", value):
            raise VqaError(f'{where}: {column} {value!r} may be one or several. Write ["a, b"] or a|b.')
        value = value.split("|" if "|" in value else ";")
    items = value if isinstance(value, list) else [value]
    texts = (_text(i.get("answer", i) if isinstance(i, dict) else i, column, where).strip() for i in items)
    return [text for text in texts if text]


def read(path: Path, need_answers: bool = True) -> list[Question]:
    suffix = path.suffix.lower()
    if suffix not in (*SUFFIXES, ".txt"):
        raise VqaError(
            f"{path} is no question set that vqa knows. Save it as CSV, TSV, JSON Lines or Parquet."
        )
    reader = {".parquet": _parquet_rows, ".jsonl": _json_lines, ".ndjson": _json_lines}.get(
        suffix, _delimited
    )
    rows = [
        (where, cells) for where, cells in reader(path) if any(v not in ("", None) for v in cells.values())
    ]
    columns = {column for _, cells in rows for column in cells}
    questions = []
    for position, (where, cells) in enumerate(rows):
        text = {
            c: _text(cells.get(c), c, where) for c in COLUMNS if c not in ("answers", "choices", "answer")
        }
        for column in {"image"} | (columns & {"split", "question_id"}):
            if not text[column]:
                raise VqaError(f"{where}: {column} is empty. Fill it in, or remove the row.")
        require_question(text["question"], where)
        answers = _list(cells.get("answers"), "answers", where)
        if not answers:
            answer = cells.get("answer")
            answers = _list(answer if isinstance(answer, list) else [answer], "answer", where)
        split = text["split"].lower().replace("_", "-") or (
            "train" if columns & {"answer", "answers"} else "test"
        )
        split = _SPLIT_NAMES.get(split, split)
        if split not in SPLITS:
            raise VqaError(
                f"{where}: the split cannot be {text['split']!r}. Choose from: {', '.join(SPLITS)}."
            )
        if need_answers and split == "train" and not answers:
            raise VqaError(f"{where}: a training question needs an answer. Add one, or remove the row.")
        questions.append(
            Question(
                re.sub(r"^(\d+)\.0$", r"\1", text["question_id"]) or position,  # pandas writes 12.0
                text["image"],
                text["question"],
                answers,
                split,
                _list(cells.get("choices"), "choices", where) or None,
                text["answer_type"] or None,
                text["question_type"] or None,
            )
        )
    return questions
