"""The official VQA 1.0 and 2.0 files."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from vqa.data.questions import Question, as_text
from vqa.data.readers.source import Source, by_key, decode
from vqa.errors import VqaError, some

SUBSETS = {"train2014": "train", "val2014": "val", "test2015": "test", "test-dev2015": "test-dev"}
_NAME = re.compile(
    rf"(v2_)?(?:(openended|multiplechoice)_)?mscoco_({'|'.join(SUBSETS)})_(questions|annotations)\.json"
)
_SETS = {"vqa1": (False, "openended"), "vqa1-mc": (False, "multiplechoice"), "vqa2": (True, "openended")}


class Asked(msgspec.Struct, gc=False):
    question_id: int
    image_id: int
    question: str
    multiple_choices: list[Any] | None = None


class Reference(msgspec.Struct, gc=False):
    answer: Any


class Annotation(msgspec.Struct, gc=False):
    question_id: int | str
    answers: list[Reference]
    answer_type: str | None = None
    question_type: str | None = None

    @property
    def texts(self) -> list[str]:
        given = [reference.answer for reference in self.answers]
        return [answer if type(answer) is str else as_text(answer) for answer in given if answer is not None]


class _Questions(msgspec.Struct):
    questions: list[Asked]


class _Annotations(msgspec.Struct):
    annotations: list[Annotation]


def read_questions(path: Path) -> list[Asked]:
    return decode(path, _Questions, "a VQA questions file").questions


def read_annotations(path: Path) -> list[Annotation]:
    return decode(path, _Annotations, "a VQA annotations file").annotations


def _role(path: Path) -> tuple[bool, str | None, str] | None:
    """(is 2.0, the task or None for annotations, the subset)"""
    match = _NAME.fullmatch(path.name.lower())
    return (bool(match[1]), match[2], match[3]) if match else None


def recognise(files: Sequence[Path]) -> Iterator[Source]:
    found = by_key(files, _role)
    for name, (v2, task) in _SETS.items():
        parts = [(s, found[v2, task, s], found.get((v2, None, s))) for s in SUBSETS if (v2, task, s) in found]
        if parts:
            yield Source(name, [f for _, *pair in parts for f in pair if f], partial(_read, parts))


def recognise_by_content(path: Path) -> list[Source]:
    """Files in the official format under other names: `*questions*.json` beside `*annotations*.json`."""
    answers = path.with_name(path.name.replace("questions", "annotations"))
    if path.suffix != ".json" or answers == path or not answers.is_file():
        return []
    subset = next((s for s in SUBSETS if s.removesuffix("2014") in path.name), "train2014")
    return [Source(path.stem, [path, answers], partial(_read, [(subset, path, answers)]))]


def _read(parts: list[tuple[str, Path, Path | None]]) -> Iterator[Question]:
    for subset, questions, annotations in parts:
        if annotations is None and subset == "train2014":
            raise VqaError(f"{questions} has no annotations file with it. Put that in the same folder.")
        asked = read_questions(questions)
        notes = {str(a.question_id): a for a in read_annotations(annotations)} if annotations else {}
        if annotations and (absent := [q.question_id for q in asked if str(q.question_id) not in notes]):
            raise VqaError(
                f"{annotations} lacks questions {some(absent)}. Use the file made for {questions}."
            )
        for q in asked:
            note = notes.pop(str(q.question_id), None)
            yield Question(
                q.question_id,
                f"COCO_{subset.replace('-dev', '')}_{q.image_id:012d}.jpg",
                q.question,
                note.texts if note else [],
                SUBSETS[subset],
                [as_text(choice) for choice in q.multiple_choices] if q.multiple_choices else None,
                note.answer_type if note else None,
                note.question_type if note else None,
                q.image_id,
            )
