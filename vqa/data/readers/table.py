"""A user's own table: what its columns mean."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from vqa.data.metric import TEXT
from vqa.data.questions import SPLITS, Question, require_question
from vqa.data.readers import cells, rows
from vqa.data.readers.rows import Rows
from vqa.data.readers.source import Source, by_set
from vqa.data.split_names import split_called, splits_in
from vqa.runtime.errors import VqaError, some
from vqa.runtime.progress import warn

PREDICTIONS = ("question_id", "image", "question", "answer", "probability")  # what `predict --out` writes
_KNOWN = {*PREDICTIONS, "answers", "split", "choices", "answer_type", "question_type", "group"} - {
    "probability"
}
_ANSWER_NAME = re.compile(
    r"(?:label|target|gold|gt|ground_?truth|reference|response|solution|an)s?"
    r"|(?:gold|gt|ground_?truth|reference|true|correct|right|direct|multiple_choice)_(?:answer|label)s?"
)
_NUMBERED_ANSWER = re.compile(r"answers?_?\d+")
_SPLIT_NAME = re.compile(r"(?:data_?(?:set_?)?)?(?:splits?|subset|set|partition|phase)(?:_name|_type|_id)?")
_LIKE_A_SPLIT = re.compile(r"tr|te|va|(?:hold|held)[\s_-]?out", re.IGNORECASE)
_NOT_READ = re.compile(r"(?:options?|choices?|answers?)_?[a-e\d]?|[a-d]")


def _column_names(path: Path) -> set[str] | None:
    with suppress(VqaError, OSError):
        return next((names for names in rows.headers(path) if {"image", "question"} <= names), None)
    return None


def is_predictions(path: Path) -> bool:
    return _column_names(path) == set(PREDICTIONS)


def sources(files: Sequence[Path]) -> Iterator[Source]:
    for name, splits in by_set(files):
        yield Source(name, list(splits), partial(_read_set, splits), TEXT.name)


def is_table(path: Path) -> bool:
    """From a quick look at the header, so that other tables in an image folder are left alone."""
    known = path.suffix.lower() in rows.SUFFIXES and _column_names(path) not in (None, set(PREDICTIONS))
    return known and not rows.obstacle(path)


def of_frame(frame: Any) -> Source:
    return Source("questions", [], partial(read, rows.of_frame(frame), Path.cwd()), TEXT.name)


def _read_set(splits: dict[Path, str | None]) -> Iterator[Question]:
    ids = count()
    for path, split in splits.items():
        yield from read(rows.of_file(path), path.parent, split, ids, unsure=len(splits_in(path.stem)) > 1)


def _values(part: Rows, column: str) -> set[str]:
    """The distinct cells of a column that holds only plain values."""
    values = [row.get(column) for _, row in part]
    plain = all(isinstance(value, str | int | float | None) for value in values)
    return {cells.label(value, column, "") for value in set(values)} - {""} if plain else set()


def _may_be_splits(column: str, values: set[str]) -> bool:
    """Whether a column with so few values looks as if it divides the rows into splits."""
    called = _SPLIT_NAME.fullmatch(column) or len(splits_in(column)) > 1
    like = [value for value in values if splits_in(value) or _LIKE_A_SPLIT.fullmatch(value)]
    flags = splits_in(column) and {value.lower() for value in values} <= {
        "0",
        "1",
        "true",
        "false",
        "yes",
        "no",
    }
    numbers = called and all(map(str.isdigit, values))
    return 1 < len(values) <= len(SPLITS) and bool(flags or numbers or len(like) > (0 if called else 1))


def _split_column(part: Rows, columns: list[str], source: str, named: str | None) -> str | None:
    """`split`; or else the column that names splits, whatever it is called. `named` is the file's split."""
    if "split" in columns:
        return "split"
    found = []
    for column in (c for c in columns if c not in _KNOWN - {"group"} and not _ANSWER_NAME.fullmatch(c)):
        values, called = _values(part, column), _SPLIT_NAME.fullmatch(column)
        splits = [value for value in values if split_called(value)]
        if splits and (called or (len(splits) == len(values) and (len(values) > 1 or not named))):
            found.append(column)
        elif _may_be_splits(column, values):
            raise VqaError(
                f"{source}: the column {column} ({some(sorted(values), 3)}) may give the splits or something else. "
                f"Add a column split with {', '.join(SPLITS[:3])}, or remove this one."
            )
    if len({tuple(split_called(str(row.get(column))) for _, row in part) for column in found}) > 1:
        raise VqaError(
            f"{source}: the columns {' and '.join(found)} give different splits. Call one of them split."
        )
    return found[0] if found else None


def _answer_columns(columns: list[str], source: str) -> list[str]:
    """`answers` and `answer`; or else the column that goes by another word for it, or the numbered ones."""
    if second := [column for column in columns if re.fullmatch(r"question_?\d+", column)]:
        raise VqaError(f"{source}: {second[0]} is a further question in the row. Give each a row of its own.")
    others, numbered = (list(filter(name.fullmatch, columns)) for name in (_ANSWER_NAME, _NUMBERED_ANSWER))
    if usual := sorted({*columns} & {"answers", "answer"}, reverse=True):
        return usual + (
            numbered if numbered and numbered[0].endswith("2") else []
        )  # from 1, they are choices
    if len(others) + bool(numbered) > 1:
        raise VqaError(
            f"{source}: the answers could be under {' or '.join(others + numbered[:1])}. Call one of them answer."
        )
    return others or numbered


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


def read(
    parts: list[Rows],
    folder: Path,
    split: str | None = None,
    ids: Iterator[int] | None = None,
    unsure: bool = False,
    to_answer: bool = False,
) -> list[Question]:
    """`split` is that of the file's name, which may be `unsure`. A table `to_answer` needs no answers."""
    ids, questions = ids or count(), []
    for part in parts:
        if part := [(where, row) for where, row in part if not all(map(_is_blank, row.values()))]:
            questions += _questions(part, folder.as_posix(), split, ids, unsure, to_answer)
    return questions


def _questions(
    part: Rows, folder: str, named: str | None, ids: Iterator[int], unsure: bool, to_answer: bool
) -> list[Question]:
    columns, source = list(dict.fromkeys(c for _, row in part for c in row)), part[0][0].rpartition(",")[0]
    if absent := [column for column in ("image", "question") if column not in columns]:
        raise VqaError(f"{source} has no column {absent[0]}, only {some(columns, 9)}. Add or rename one.")
    split_column = None if to_answer else _split_column(part, columns, source, named)
    answer_columns = [] if to_answer else _answer_columns(columns, source)
    if unsure and not split_column:
        raise VqaError(f"The name of {source} has two splits in it. Add a column split, or rename the file.")
    unused = [
        column
        for column in columns
        if column
        and not column.startswith("index_")
        and column not in {*_KNOWN, *answer_columns, split_column, "id"}
    ]
    if unused and not (answer_columns or to_answer):
        warn(f"{source} has no column answer, and cannot be trained on. Not read: {some(unused)}.")
    elif (choices := list(filter(_NOT_READ.fullmatch, unused))) and "choices" not in columns:
        warn(f"{source}: not read: {some(choices)}. If those are choices, put them under choices, as a|b.")
    marked = {c: cells.marks_lists(row.get(c) for _, row in part) for c in [*answer_columns, "choices"]}
    filled = [column for column in ("image", split_column, "question_id") if column in columns and column]
    labels = [c for c in {*filled, "answer_type", "question_type", "group"} if c in columns]
    questions = []
    for where, row in part:
        text = {column: cells.label(row.get(column), column, where) for column in labels}
        for column in filled:
            if not text[column]:
                raise VqaError(f"{where}: {column} is empty. Fill it in, or remove the row.")
        require_question(question := cells.text(row.get("question"), "question", where), where)
        given = [
            cells.several(row.get(c), c, where, c.endswith("s") and c != "ans", marked[c])
            for c in answer_columns
        ]
        answers = (
            given[0] if answer_columns[:1] == ["answers"] and given[0] else [a for g in given for a in g]
        )
        split = split_called(text[split_column]) if split_column else named or ("train" if given else "test")
        if split is None:
            raise VqaError(
                f"{where}: the split cannot be {text[str(split_column)]!r}. Choose from: {', '.join(SPLITS)}."
            )
        if split == "train" and not answers:
            raise VqaError(f"{where}: a training question needs an answer. Add one, or remove the row.")
        position = next(ids)
        questions.append(
            Question(
                text.get("question_id", position),
                text["image"],
                question,
                answers,
                split,
                cells.several(row.get("choices"), "choices", where, True, marked["choices"]) or None,
                text.get("answer_type") or None,
                text.get("question_type") or None,
                group=text.get("group") or None if split_column != "group" else None,
                folder=folder,
            )
        )
    _require_answers_among_choices(questions, [where for where, _ in part])
    return questions


def _require_answers_among_choices(questions: list[Question], places: list[str]) -> None:
    posed = [(q, where) for q, where in zip(questions, places, strict=True) if q.choices and q.answers]
    outside = [
        (q, at) for q, at in posed if {*map(TEXT.key, q.answers)}.isdisjoint(map(TEXT.key, q.choices or ()))
    ]
    if outside:
        problem = f"{outside[0][1]}: the answer {outside[0][0].answers[0]!r} is none of the choices"
        if 2 * len(outside) > len(posed):
            raise VqaError(
                f"{problem}, as in most rows. Write the right choice out, not its letter or number."
            )
        warn(f"{problem}. No model can get such a row right, and there are {len(outside):,}.")
