"""WUPS, DAQUAR's soft set accuracy (Malinowski and Fritz 2014)."""

import math
from collections.abc import Callable, Sequence
from functools import cache

from vqa.data.metric import members, percent
from vqa.runtime.errors import VqaError, optional

Similarity = Callable[[str, str], float]


def wordnet_similarity() -> Similarity:
    """The best Wu-Palmer similarity over two words' noun senses."""
    wordnet = optional("nltk.corpus", "wups").wordnet
    try:
        wordnet.ensure_loaded()
    except LookupError:
        raise VqaError("NLTK has no WordNet here. Run: python -m nltk.downloader wordnet") from None

    @cache
    def similarity(first: str, second: str) -> float:
        senses = wordnet.synsets(first, "n"), wordnet.synsets(second, "n")
        return max((a.wup_similarity(b) or 0.0 for a in senses[0] for b in senses[1]), default=0.0)

    return similarity


def wups(
    predictions: Sequence[str], references: Sequence[str], threshold: float, similar: Similarity
) -> float:
    def match(first: str, second: str) -> float:
        value = 1.0 if first == second else similar(first, second)
        return value if value >= threshold else 0.1 * value

    def directed(these: list[str], those: list[str]) -> float:
        return math.prod(max((match(a, b) for b in those), default=0.0) for a in these)

    pairs = zip(map(members, predictions), map(members, references), strict=True)
    return percent(min(directed(said, meant), directed(meant, said)) for said, meant in pairs)
