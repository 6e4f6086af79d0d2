"""The question table that every reader produces."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from vqa.data.metric import METRICS, Metric
from vqa.runtime.errors import VqaError

SPLITS = ("train", "val", "test", "test-dev")
MOST_CHARACTERS = 1_000  # in a question
MOST_ANSWER_CHARACTERS = 10_000

COLUMNS = {
    "image": pa.string(),
    "question": pa.string(),
    "answers": pa.list_(pa.string()),
    "split": pa.string(),
    "choices": pa.list_(pa.string()),
    "answer_type": pa.string(),
    "question_type": pa.string(),
    "coco_id": pa.int64(),
    "group": pa.string(),
    "folder": pa.dictionary(pa.int32(), pa.string()),
}


class Question(msgspec.Struct, gc=False):
    question_id: int | str
    image: str
    question: str
    answers: list[str]
    split: str
    choices: list[str] | None = None
    answer_type: str | None = None
    question_type: str | None = None
    coco_id: int | None = None
    group: str | None = None
    folder: str | None = None  # of its file, which by default is the set's first


def require_question(text: str, where: str) -> None:
    if not isinstance(text, str):
        raise VqaError(f"{where}: a question must be text, not {type(text).__name__}.")
    if not text.strip():
        raise VqaError(f"{where}: the question is empty. Type one in.")
    if len(text) > MOST_CHARACTERS:
        raise VqaError(
            f"{where}: the question has {len(text):,} characters; the limit is {MOST_CHARACTERS:,}."
        )


def as_text(value: object) -> str:
    """A JSON or Parquet value as it was typed."""
    return str(value).lower() if isinstance(value, bool | np.bool) else str(value)


def _is_integer(value: int | str) -> bool:
    text = str(value)
    return text.isascii() and text.isdigit() and len(text) < 19 and str(int(text)) == text


def to_table(questions: Iterable[Question], source: Path) -> pa.Table:
    """Check the questions and make their table. Ids are integers if all of them are, else text."""
    rows = list(questions)
    if not rows:
        raise VqaError(f"{source} holds no questions.")
    answered = {row.split for row in rows if row.answers} | {"train"}
    folder = source.parent.as_posix()
    for row in rows:
        where = f"{source}, question {row.question_id}"
        require_question(row.question, where)
        row.folder = row.folder or folder
        if not row.answers and row.split in answered:
            raise VqaError(f"{where}: there is no answer, which the {row.split} split needs. Add one.")
        if max(map(len, row.answers), default=0) > MOST_ANSWER_CHARACTERS:
            raise VqaError(f"{where}: an answer is past the limit of {MOST_ANSWER_CHARACTERS:,} characters.")
    kind = int if all(_is_integer(row.question_id) for row in rows) else str
    ids = [kind(row.question_id) for row in rows]
    (split, repeated), times = Counter(zip((row.split for row in rows), ids, strict=True)).most_common(1)[0]
    if times > 1:
        raise VqaError(f"{source}: question id {repeated} is used {times} times in {split}. Make ids unique.")
    try:
        columns = {name: pa.array([getattr(r, name) for r in rows], type_) for name, type_ in COLUMNS.items()}
    except (UnicodeError, OverflowError) as error:
        raise VqaError(f"{source} holds a value that cannot be stored: {error}") from error
    return pa.table({"question_id": pa.array(ids), **columns, "image_as_typed": columns["image"]})


def metric_of(table: pa.Table) -> Metric:
    return METRICS[table.schema.metadata[b"metric"].decode()]
