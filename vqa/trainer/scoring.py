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

BATCH_SIZE = 256


@torch.no_grad()
def answer_all(
    members: Sequence[tuple[Network, Examples]],
    table: pa.Table,
    team: Team,
    cancelled: Callable[[], bool] = lambda: False,
) -> list[list[Answer]]:
    """The five best answers to each question; or nothing, if it is `cancelled` midway.

    In fp32, so that the answers do not depend on how questions are batched.
    """
    batches = cut(members[0][1].grids.image_of, BATCH_SIZE)[team.rank :: team.size]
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
            answered.update(zip(rows.tolist(), rank(distributions, given, 5, metric_of(table)), strict=True))
            advance(len(rows))
    answered = {row: answers for part in team.gather(answered) for row, answers in part.items()}
    return [answered[row] for row in range(len(table))] if len(answered) == len(table) else []


def first(answers: list[Answer]) -> str:
    return answers[0].answer if answers else ""


def question_scores(answered: list[list[Answer]], table: pa.Table) -> tuple[list[float], list[bool]]:
    """Each question's accuracy and top-5."""
    kind, scores, hits = metric_of(table), [], []
    references = (row for batch in table.select(["answers"]).to_batches(8192) for row in batch[0].to_pylist())
    for answers, given in zip(answered, references, strict=True):
        scores.append(metric.accuracy(first(answers), given, kind))
        hits.append(metric.in_top([answer.answer for answer in answers], given, kind))
    return scores, hits


def summarise(answered: list[list[Answer]], table: pa.Table) -> dict[str, Any]:
    scores, hits = question_scores(answered, table)
    summary = metric.summarise(scores, table["answer_type"].to_pylist(), table["question_type"].to_pylist())
    return summary | {"top5": metric.percent(hits)}
