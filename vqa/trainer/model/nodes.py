"""Which GRU states a batch needs. Both layouts are exact, because a state depends only on the words so far."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vqa.transfer import upload

Rows = Tensor | slice
ALL = slice(None)


@dataclass(frozen=True)
class Nodes:
    """A node is one state. They are numbered level by level, and level n has read n + 1 words."""

    words: Tensor
    word_of_node: Rows  # into `words`
    level_sizes: list[int]
    steps: Sequence[tuple[Rows, Rows]]  # a level's parents in the level above; each node's place among them
    node_at: Tensor  # questions x words; past a question's end, its last node


def _node_at(ranked: np.ndarray, order: np.ndarray, place: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    node_at = np.empty(ranked.shape, np.int64)
    node_at[order] = np.maximum.accumulate(np.where(ranked != 0, place + sizes.cumsum() - sizes, 0), axis=1)
    return node_at


def by_prefix(tokens: np.ndarray) -> Nodes:
    """A node for each distinct prefix in `tokens` (questions x words, padded with 0), for a CPU.

    Questions share their openings ("what color is the"), so this halves the work; padding costs nothing.
    """
    order = np.lexsort(tokens.T[::-1])
    ranked = tokens[order]
    starts = np.ones(ranked.shape, bool)  # where a prefix differs from the one above it
    starts[1:] = np.logical_or.accumulate(ranked[1:] != ranked[:-1], axis=1)
    starts &= ranked != 0
    place = starts.cumsum(0) - 1  # within the level
    sizes = starts.sum(0)
    steps = []
    for level in range(1, ranked.shape[1]):
        parents, among = np.unique(place[starts[:, level], level - 1], return_inverse=True)
        steps.append((torch.from_numpy(parents), torch.from_numpy(among)))
    words, word_of_node = map(torch.from_numpy, np.unique(ranked.T[starts.T], return_inverse=True))
    return Nodes(
        words, word_of_node, sizes.tolist(), steps, torch.from_numpy(_node_at(ranked, order, place, sizes))
    )


def by_length(tokens: np.ndarray, device: torch.device, level_sizes: np.ndarray | None = None) -> Nodes:
    """A node for each word, the longest questions first, for a GPU: a level's parents need no gathering.

    `level_sizes` may leave room to spare, so that batches share one shape. Spare nodes are never read.
    """
    present = tokens != 0
    sizes = present.sum(0) if level_sizes is None else level_sizes
    order = np.argsort(-present.sum(1), kind="stable")
    ranked = np.zeros((len(tokens), len(sizes)), np.int64)
    ranked[:, : tokens.shape[1]] = tokens[order]
    place = np.arange(len(tokens))[:, None]
    return Nodes(
        upload(ranked.T[(place < sizes).T], device),
        ALL,
        sizes.tolist(),
        [(slice(size), ALL) for size in sizes[1:].tolist()],
        upload(_node_at(ranked, order, place, sizes), device),
    )
