"""Answering a whole table, and scoring the answers."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import torch

from vqa.data import metric
from vqa.data.questions import metric_of
from vqa.progress import bar
from vqa.trainer.batches import Examples, cut
from vqa.trainer.model.network import Network
from vqa.trainer.ranking import Answer, rank
from vqa.trainer.team import Team

BATCH_SIZE, BATCH_SIZE_ON_GPU = 256, 512


@torch.no_grad()
def answer_all(
    members: Sequence[tuple[Network, Examples]],
    table: pa.Table,
    kind: metric.Metric,
    team: Team,
    cancelled: Callable[[], bool] = lambda: False,
) -> list[list[Answer]]:
    """The five best answers to each question; or nothing, if it is `cancelled` midway.

    In fp32, so that the answers do not depend on how questions are batched.
    """
    size = BATCH_SIZE_ON_GPU if team.device.type == "cuda" else BATCH_SIZE
    batches = cut(members[0][1].grids.image_of, size)[team.rank :: team.size]
    choices = table["choices"].to_pylist()
    answered: dict[int, list[Answer]] = {}
    for network, _ in members:
        network.eval()
    with bar("Answering", sum(map(len, batches)), "questions") as advance:
        for rows, *views in zip(batches, *(examples.stream(batches) for _, examples in members), strict=True):
            if cancelled():
                break
            given = [choices[row] for row in rows]
            distributions = [
                network.head.distribution(network(batch.inputs)[0], 5, given)
                for (network, _), batch in zip(members, views, strict=True)
            ]
            answered.update(zip(rows.tolist(), rank(distributions, given, 5, kind), strict=True))
            advance(len(rows))
    answered = {row: answers for part in team.gather(answered) for row, answers in part.items()}
    return [answered[row] for row in range(len(table))] if len(answered) == len(table) else []


def first(answers: list[Answer]) -> str:
    return answers[0].answer if answers else ""


class Marker:
    """Scores answers to a table's questions. The references are read once, however many epochs are scored."""

    def __init__(self, table: pa.Table) -> None:
        self._sheets: list[metric.Sheet] = []
        self._commonest: list[metric.Sheet] = []
        self._types = table["answer_type"].to_pylist(), table["question_type"].to_pylist()
        kind = metric_of(table)
        for batch in table.select(["answers"]).to_batches(8192):
            for references in batch[0].to_pylist():
                self._sheets.append(sheet := kind.sheet(references))
                self._commonest.append(kind.sheet([metric.commonest(references)]) if sheet[2] else sheet)

    def scores(self, answered: list[list[Answer]]) -> list[float]:
        return [
            metric.mark(first(answers), sheet) for answers, sheet in zip(answered, self._sheets, strict=True)
        ]

    def top5(self, answered: list[list[Answer]]) -> float:
        """The paper's measure: how often the commonest reference, or any alternative, is among the answers."""
        return metric.percent(
            any(read(answer) in wanted for answer, _ in answers)
            for answers, (read, wanted, _) in zip(answered, self._commonest, strict=True)
        )

    def summarise(self, answered: list[list[Answer]]) -> dict[str, Any]:
        return metric.summarise(self.scores(answered), *self._types) | {"top5": self.top5(answered)}
