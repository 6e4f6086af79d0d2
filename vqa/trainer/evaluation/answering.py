"""Answering a whole table."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyarrow as pa
import torch
from torch import nn

from vqa.data.metric import Metric
from vqa.data.scorer import Answer
from vqa.runtime.processes import ProcessGroup
from vqa.runtime.progress import bar
from vqa.trainer.evaluation.ranking import rank
from vqa.trainer.loader.examples import Examples
from vqa.trainer.loader.lexicon import Lexicon
from vqa.trainer.runs.calls import call, distribution


class Member(NamedTuple):
    model: nn.Module
    lexicon: Lexicon
    examples: Examples


@torch.no_grad()
def answer_all(
    members: Sequence[Member],
    table: pa.Table,
    metric: Metric,
    group: ProcessGroup,
    cancelled: Callable[[], bool] = lambda: False,
) -> list[list[Answer]]:
    """The five best answers to each question; or nothing, if it is `cancelled` midway.

    In fp32, so that the answers do not depend on how questions are batched.
    """
    batches = members[0].examples.cut(group.backend.answers_at_once)[group.rank :: group.size]
    choices, answered = table["choices"].to_pylist(), dict[int, list[Answer]]()
    with (
        bar("Answering", sum(map(len, batches)), "questions") as advance,
        group.backend.repeatable(exact=True),
    ):
        for rows, *views in zip(batches, *(m.examples.stream(batches) for m in members), strict=True):
            if cancelled():
                break
            given = [choices[row] for row in rows]
            outputs = (call(member.model.eval(), batch) for member, batch in zip(members, views, strict=True))
            found = [
                distribution(output, m.lexicon, 5, given, group.backend)
                for m, output in zip(members, outputs, strict=True)
            ]
            answered.update(zip(rows.tolist(), rank(found, given, 5, metric), strict=True))
            advance(len(rows))
    answered = {row: answers for part in group.gather(answered) for row, answers in part.items()}
    return [answered[row] for row in range(len(table))] if len(answered) == len(table) else []
