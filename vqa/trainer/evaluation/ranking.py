"""From one or several models' probabilities to ranked answers."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import xxhash
from torch import Tensor

from vqa.data.metric import Metric
from vqa.data.scorer import Answer
from vqa.trainer.model.output import Choices, Distribution


@lru_cache(4)
def _union(
    vocabularies: tuple[tuple[str, ...], ...], metric: Metric
) -> tuple[list[str], dict[str, int], list[Tensor]]:
    """The answers of all models, each key's column, and where each model's answers go."""
    spelt: dict[str, str] = {}
    for answer in (answer for vocabulary in vocabularies for answer in vocabulary):
        spelt.setdefault(metric.key(answer), answer)
    columns = {key: column for column, key in enumerate(spelt)}
    places = [torch.tensor([columns[metric.key(a)] for a in v], dtype=torch.long) for v in vocabularies]
    return list(spelt.values()), columns, places


def _shuffled(choices: Sequence[str]) -> list[str]:
    """In an order that depends on nothing but which choices they are. It breaks ties, as a guess would."""
    seed = xxhash.xxh3_64_intdigest("\0".join(sorted(choices)).encode(errors="replace"))
    return sorted(choices, key=lambda choice: xxhash.xxh3_64_intdigest(choice.encode(errors="replace"), seed))


def rank(
    distributions: Sequence[Distribution], choices: Choices, top: int, metric: Metric
) -> list[list[Answer]]:
    """The `top` answers by mean probability. With choices, those alone, their probabilities summing to 1."""
    names, columns, places = _union(tuple(tuple(answers) for answers, _ in distributions), metric)
    mean = torch.zeros(len(choices), len(names), device=distributions[0][1].device)
    for place, (_, probabilities) in zip(places, distributions, strict=True):
        each = probabilities.to(mean)
        spread = torch.zeros_like(mean).scatter_reduce_(
            1, place.to(mean.device).expand_as(each), each, "amax"
        )
        mean += spread / len(places)
    values, indices = (part.tolist() for part in mean.topk(min(top, len(names))))
    every = mean.cpu().numpy() if any(choices) else np.empty(0)
    ranked = []
    for row, (given, best, chances) in enumerate(zip(choices, indices, values, strict=True)):
        if not given:
            ranked.append([Answer(names[i], p) for i, p in zip(best, chances, strict=True) if p > 0])
            continue
        found = {
            c: float(every[row, columns[key]]) if (key := metric.key(c)) in columns else 0.0
            for c in _shuffled(given)
        }
        total = sum(found.values())
        answers = [Answer(choice, p / total if total else 1 / len(found)) for choice, p in found.items()]
        ranked.append(sorted(answers, key=lambda answer: -answer.probability)[:top])
    return ranked
