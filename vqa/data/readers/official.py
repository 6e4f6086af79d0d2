"""The official VQA 1.0 and 2.0 files, and others in their format."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from vqa.data.questions import Question, as_text
from vqa.data.readers.source import Source, by_key, by_set, decode, head
from vqa.data.split_names import split_called
from vqa.runtime.errors import VqaError, some

SUBSETS = {"train2014": "train", "val2014": "val", "test2015": "test", "test-dev2015": "test-dev"}
_NAME = re.compile(rf"(v2_)?(openended|multiplechoice)_mscoco_({'|'.join(SUBSETS)})_questions\.json")
_TASK = re.compile(r"(openended|multiplechoice)_")
# Sets that are delivered under VQA 1.0's file names, and what gives each away.
_NAMESAKES = {"okvqa": r'"raw_answer"\s*:|"question_types"\s*:|OK-VQA', "tdiuc": r'"ans_source"\s*:|TDIUC'}
_Part = tuple[str, Path, Path | None]  # a split, its questions, its annotations


class Asked(msgspec.Struct, gc=False):
    question_id: int
    image_id: int | str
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


def _annotations(questions: Path, files: Sequence[Path]) -> Path | None:
    """The nearest file that has the name which goes with that of `questions`."""
    wanted = re.sub("question(s?)", r"annotation\1", _TASK.sub("", questions.name.lower()))
    found = [f for f in files if f != questions and _TASK.sub("", f.name.lower()) == wanted]

    def nearness(file: Path) -> tuple[int, bool]:
        return len(os.path.commonpath([file, questions])), file.parent == questions.parent

    nearest = max(map(nearness, found), default=None)
    return by_key(found, lambda file: "" if nearness(file) == nearest else None).get("")


def _in_the_format(path: Path) -> bool:
    start = head(path)
    if re.search(r'"answers?"\s*:', start):
        return False  # its answers are its own, not in a file of annotations
    return all(
        re.search(rf'"{key}"\s*:', start) for key in ("questions", "question_id", "image_id", "question")
    )


def _set_name(questions: Path, annotations: Path | None) -> str:
    version, task, _ = _NAME.findall(questions.name.lower())[0]
    if version or task == "multiplechoice":
        return "vqa2" if version else "vqa1-mc"
    signs = head(annotations or questions) + head(questions)[:2000] + head(questions, tail=True)[-2000:]
    return next((name for name, sign in _NAMESAKES.items() if re.search(sign, signs)), "vqa1")


def _source(name: str, parts: list[_Part]) -> Source:
    return Source(name, [file for _, *pair in parts for file in pair if file], partial(_read, parts))


def recognise(files: Sequence[Path]) -> Iterator[Source]:
    """The published sets go by their file names. Other files in their format are named as tables are."""
    jsons = [file for file in files if file.suffix.lower() == ".json"]
    notes = [file for file in jsons if "annotation" in file.name.lower()]
    paired = {
        file: _annotations(file, notes)
        for file in jsons
        if _NAME.fullmatch(file.name.lower()) or ("question" in file.name.lower() and _in_the_format(file))
    }

    def role(file: Path) -> tuple[str, str] | None:
        match = _NAME.fullmatch(file.name.lower())
        return (_set_name(file, paired[file]), match[3]) if match else None

    found = by_key(paired, role)
    for name in sorted({name for name, _ in found}):
        yield _source(name, [(SUBSETS[s], f, paired[f]) for s in SUBSETS if (f := found.get((name, s)))])
    for name, splits in by_set(file for file in paired if not _NAME.fullmatch(file.name.lower())):
        parts = [(split or _declared_split(f, paired[f]), f, paired[f]) for f, split in splits.items()]
        if parts := [part for part in parts if part[2] or part[0] != "train"]:
            yield _source(name, parts)


def _header(path: Path, key: str) -> str:
    match = re.search(rf'"{key}"\s*:\s*"([^"]*)"', head(path) + head(path, tail=True))
    return match[1] if match else ""


def _declared_split(questions: Path, annotations: Path | None) -> str:
    return split_called(_header(questions, "data_subtype").rstrip("0123456789")) or (
        "train" if annotations else "test"
    )


def _coco_prefix(questions: Path) -> str | None:
    """What comes before the id in its pictures' names, if a file says that they are COCO's."""
    said = f"{questions.name} {_header(questions, 'data_type')} {_header(questions, 'data_subtype')}".lower()
    subset = next((subset for subset in SUBSETS if subset in said), None)
    if not re.search("(?<![a-z])(?:ms)?coco(?![a-z])", said) and (subset is None or "abstract" in said):
        return None
    return f"COCO_{subset.replace('-dev', '')}_" if subset else ""


def _read(parts: list[_Part]) -> Iterator[Question]:
    for split, questions, annotations in parts:
        if annotations is None and split == "train":
            raise VqaError(f"{questions} has no annotations file with it. Put that in the same folder.")
        asked, prefix, folder = (
            read_questions(questions),
            _coco_prefix(questions),
            questions.parent.as_posix(),
        )
        notes = {str(a.question_id): a for a in read_annotations(annotations)} if annotations else {}
        if annotations and (absent := [q.question_id for q in asked if str(q.question_id) not in notes]):
            raise VqaError(
                f"{annotations} lacks questions {some(absent)}. Use the file made for {questions}."
            )
        for q in asked:
            note = notes.pop(str(q.question_id), None)
            coco = int(q.image_id) if prefix is not None and str(q.image_id).isdecimal() else None
            yield Question(
                q.question_id,
                str(q.image_id) if coco is None else f"{prefix}{coco:012d}.jpg",
                q.question,
                note.texts if note else [],
                split,
                [as_text(choice) for choice in q.multiple_choices] if q.multiple_choices else None,
                note.answer_type if note else None,
                note.question_type if note else None,
                coco,
                folder=folder,
            )
