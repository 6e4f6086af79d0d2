import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support import command, command_json

import vqa
from vqa import open_store
from vqa.data import metric, wups
from vqa.data.scorer import Answer, Scorer
from vqa.data.words import vocabularies as text

OFFICIAL = Path(__file__).parent / "official-metric"
EXPECTED, RESULTS, ANNOTATIONS = (
    json.loads((OFFICIAL / f"{name}.json").read_text()) for name in ("expected", "results", "annotations")
)


def test_every_question_scores_as_the_official_evaluator_had_it():
    said = {result["question_id"]: result["answer"] for result in RESULTS}
    scores = {
        str(note["question_id"]): metric.accuracy(
            said[note["question_id"]], [a["answer"] for a in note["answers"]]
        )
        for note in ANNOTATIONS["annotations"]
    }
    assert {id_: round(100 * score, 2) for id_, score in scores.items()} == EXPECTED["per_question"]


def test_score_command_matches_the_official_totals():
    scored = command_json(
        "score", "--results", OFFICIAL / "results.json", "--annotations", OFFICIAL / "annotations.json"
    )
    assert (scored["questions"], scored["accuracy"]) == (600, EXPECTED["overall"])
    assert scored["per_answer_type"] == EXPECTED["per_answer_type"]
    assert scored["per_question_type"] == EXPECTED["per_question_type"]


@pytest.mark.parametrize(
    ("prediction", "references", "expected"),
    [
        ("none", ["none"] + ["dog"] * 9, 0.3),
        ("yes!", ["yes"] * 10, 0),
        ("two", ["2"] * 2 + ["3"] * 8, 0.6),
        ("The two dogs.", ["2 dogs"], 1),
        ("2 cats", ["2 dogs"], 0),
        ("a", ["A"], 1),
        ("the", ["A"], 0),
    ],
)
def test_accuracy(prediction, references, expected):
    assert metric.accuracy(prediction, references) == pytest.approx(expected)


def test_daquar_answers_are_sets():
    assert metric.accuracy("pen, book", ["book, pen"], metric.SETS) == 1
    assert metric.accuracy("book", ["book, pen"], metric.SETS) == 0


def test_top5_asks_for_the_commonest_reference(store):
    table = open_store(store).questions("vqa2")[:1]
    references = pa.array([["cat"] * 6 + ["dog"] * 4])
    marker = Scorer(table.set_column(table.column_names.index("answers"), "answers", references))
    assert marker.top5([[Answer(answer, 0.2) for answer in ("a", "b", "c", "d", "The cat.")]]) == 100
    assert marker.top5([[Answer("dog", 1)]]) == 0


def test_wups_takes_the_worse_direction_and_shrinks_weak_matches():
    def similar(a, b):
        return {frozenset(["cup", "mug"]): 0.95}.get(frozenset([a, b]), 0.5)

    assert wups.wups(["mug"], ["cup, desk"], 0.0, similar) == pytest.approx(100 * 0.95 * 0.5)
    assert wups.wups(["mug"], ["cup, desk"], 0.9, similar) == pytest.approx(100 * 0.95 * 0.05)


def test_check_names_missing_extra_duplicate_and_string_ids(tmp_path):
    missing, typed, twice = (result["question_id"] for result in RESULTS[:3])
    broken = [
        {"question_id": str(typed), "answer": "x"},
        *RESULTS[2:],
        RESULTS[2],
        {"question_id": 7, "answer": "x"},
    ]
    (tmp_path / "r.json").write_text(json.dumps(broken))
    message = command(
        "check", "--results", "r.json", "--questions", OFFICIAL / "questions.json", status=1
    ).stderr
    for part in (
        f"missing ids (1): {missing}",
        "extra ids (1): 7",
        f"duplicate ids (1): {twice}",
        f"'{typed}'",
    ):
        assert part in message
    with pytest.raises(vqa.VqaError, match="missing ids"):
        vqa.score("r.json", OFFICIAL / "annotations.json")
    assert vqa.check(OFFICIAL / "results.json", OFFICIAL / "questions.json")["questions"] == 600


@pytest.mark.parametrize(
    "pair",
    "-5/5 B+/B- B-/B <10/>10 C++/C A+/+ 1.5/15 1,5/15 .5/5 1-2/12 5'/5\" 10²/102 50%/50 (0,1]/[0,1] A/the".split(),  # noqa: SIM905
)
def test_signs_keep_a_users_answers_apart(pair):
    said, meant = pair.split("/")
    assert (metric.accuracy(said, [meant], metric.TEXT), metric.accuracy(meant, [meant], metric.TEXT)) == (
        0,
        1,
    )


@pytest.mark.parametrize(
    ("prediction", "references", "expected"),
    [
        ("couch", ["sofa", "couch"], 1),
        ("divan", ["sofa", "couch", "settee", "divan", "lounge"], 1),
        ("bed", ["sofa", "couch"], 0),
        ("yes", ["Yes"] * 5, 1),
        ("blue", ["red"] * 8 + ["Blue.", "blue"], 0.6),
        ("The two T-shirts!", ["2 t shirts"], 1),
        ("< 1,000", ["<1000"], 1),
        ("2", ["2.0"], 1),
        ("1.2", ["1.2.0"], 0),
        ("positive", ["A positive"], 0),
        ("x y", ["x - y"], 0),
        ("\u201cA dog.\u201d", ["dog"], 1),
        ("America", ["USA", "U.S.A.", "US", "United States", "America"], 1),
        ("vitamin", ["vitamin A"], 0),
    ],
)
def test_a_few_answers_are_alternatives_and_many_are_votes(prediction, references, expected):
    assert metric.accuracy(prediction, references, metric.TEXT) == pytest.approx(expected)


@pytest.mark.parametrize("kind", [metric.TEXT, metric.OFFICIAL])
def test_each_answer_is_trained_towards_what_it_would_score(kind):
    rows = [
        ["sofa", "Couch", "couch."],
        ["2"] * 6 + ["Two", "-2", "rare", "sofa"],
        ["rare", "a", "b", "c", "sofa"],
    ]
    answers = [a for a in text.answer_vocabulary(pa.chunked_array([rows]), 3, 99, kind) if a != "rare"]
    ids, weights = (part.padded() for part in text.soft_targets(pa.chunked_array([rows]), answers, kind))
    for references, some_ids, some_weights in zip(rows[:2], ids, weights, strict=False):
        scores = np.array([metric.accuracy(answer, references, kind) for answer in answers])
        assert np.bincount(some_ids, some_weights, len(answers)) == pytest.approx(scores / scores.sum())
