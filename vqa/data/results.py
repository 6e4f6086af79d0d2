"""Results files in the evaluation server's format: checking and scoring them offline."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from vqa.data import metric
from vqa.data.files import AnyPath
from vqa.data.questions import as_text
from vqa.data.readers.official import read_annotations, read_questions
from vqa.data.readers.source import decode
from vqa.runtime.errors import VqaError, explained, some


class Result(msgspec.Struct, gc=False):
    question_id: int | str
    answer: Any


class Checked(TypedDict):
    questions: int
    valid: bool


def read_results(path: Path) -> list[Result]:
    return decode(path, list[Result], 'a results file, which is [{"question_id": 1, "answer": "yes"}, ...]')


def require_valid(
    results: Sequence[Result], expected: Mapping[int | str, Sequence[str] | None], where: Path
) -> None:
    """`expected` maps each question id to its choices, if it has any."""
    known = {str(id_): id_ for id_ in expected}
    counts = Counter(str(result.question_id) for result in results)
    problems: dict[str, list[Any]] = {
        "missing ids": [id_ for id_ in known if id_ not in counts],
        "extra ids": [id_ for id_ in counts if id_ not in known],
        "duplicate ids": [id_ for id_, times in counts.items() if times > 1],
        "ids that are strings, not integers": [
            repr(r.question_id)
            for r in results
            if isinstance(r.question_id, str) and type(known.get(r.question_id)) is int
        ],
        "answers that are not among the choices": [
            r.question_id for r in results if r.answer not in (expected.get(r.question_id) or [r.answer])
        ],
    }
    if found := [f"{problem} ({len(ids):,}): {some(ids)}" for problem, ids in problems.items() if ids]:
        raise VqaError(
            "\n  ".join([f"{where} must have exactly one answer to each question, but it has", *found])
        )


@explained
def check(results: AnyPath, questions: AnyPath) -> Checked:
    """Check a results file against an official questions file, as the server would."""
    given = read_results(Path(results))
    require_valid(
        given, {q.question_id: q.multiple_choices for q in read_questions(Path(questions))}, Path(results)
    )
    if untyped := [result.question_id for result in given if not isinstance(result.answer, str)]:
        raise VqaError(f"{results}: answers must be strings. Put quotes round those of {some(untyped)}.")
    return {"questions": len(given), "valid": True}


@explained
def score(results: AnyPath, annotations: AnyPath) -> metric.Summary:
    """The official accuracy of anyone's results file."""
    given, notes = read_results(Path(results)), read_annotations(Path(annotations))
    if not notes or not all(note.answers for note in notes):
        raise VqaError(f"{annotations} lacks reference answers. Use the annotations of a train or val split.")
    require_valid(given, {note.question_id: None for note in notes}, Path(results))
    answers = {str(result.question_id): as_text(result.answer) for result in given}
    scores = [metric.accuracy(answers[str(note.question_id)], note.texts) for note in notes]
    return metric.summarise(scores, (n.answer_type for n in notes), (n.question_type for n in notes))
