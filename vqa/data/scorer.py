"""Scoring ranked answers against a question table."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from vqa.data import metric
from vqa.data.questions import metric_of


class Answer(NamedTuple):
    answer: str
    probability: float


Answered = Sequence[Sequence[Answer]]  # for each question, the best first


def first(answers: Sequence[Answer]) -> str:
    return answers[0].answer if answers else ""


class Scorer:
    """By the table's own metric, unless another is given."""

    def __init__(self, table: pa.Table, kind: metric.Metric | None = None) -> None:
        self._table, self._metric = table, kind or metric_of(table)

    @cached_property
    def _sheets(self) -> tuple[list[metric.Sheet], list[metric.Sheet]]:
        """Of all references, and of the commonest. They are read once, however many epochs are scored."""
        every, commonest = [], []
        for batch in self._table.select(["answers"]).to_batches(8192):
            for references in batch[0].to_pylist():
                every.append(sheet := self._metric.sheet(references))
                commonest.append(self._metric.sheet([metric.commonest(references)]) if sheet[2] else sheet)
        return every, commonest

    def scores(self, answered: Answered) -> list[float]:
        return [
            metric.mark(first(answers), sheet)
            for answers, sheet in zip(answered, self._sheets[0], strict=True)
        ]

    def accuracy(self, answered: Answered) -> float:
        return metric.percent(self.scores(answered))

    def top5(self, answered: Answered) -> float:
        """The paper's measure: how often the commonest reference, or any alternative, is among the answers."""
        return metric.percent(
            any(read(answer) in wanted for answer, _ in answers)
            for answers, (read, wanted, _) in zip(answered, self._sheets[1], strict=True)
        )

    def summarise(self, answered: Answered) -> metric.Summary:
        return metric.summarise(
            self.scores(answered), *(self._table[c].to_pylist() for c in ("answer_type", "question_type"))
        )
