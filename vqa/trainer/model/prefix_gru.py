"""A GRU that runs once for each distinct prefix in a batch.

Exact, because a state depends only on the words so far. Questions share their openings ("what color
is the"), so this halves the work; padding costs nothing.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vqa.trainer.model.layers import linear, times_transposed, weight_gradient


@dataclass(frozen=True)
class PrefixTree:
    """Nodes are distinct prefixes, numbered level by level."""

    words: Tensor  # the distinct words
    word_of_node: Tensor  # into `words`
    level_sizes: list[int]
    steps: list[tuple[Tensor, Tensor]]  # a level's parents in the level above; each node's place among them
    node_at: Tensor  # questions x words; past a question's end, its last node

    @staticmethod
    def of(tokens: np.ndarray) -> "PrefixTree":
        """`tokens` is questions x words, padded with 0."""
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
        node_at = np.empty(ranked.shape, np.int64)
        node_at[order] = np.maximum.accumulate(
            np.where(ranked != 0, place + sizes.cumsum() - sizes, 0), axis=1
        )
        words, word_of_node = map(torch.from_numpy, np.unique(ranked.T[starts.T], return_inverse=True))
        return PrefixTree(words, word_of_node, sizes.tolist(), steps, torch.from_numpy(node_at))


class _Collect(torch.autograd.Function):
    """Passes a weight on. Backwards, forms its gradient in one product from what its users left in
    `pairs`, where autograd would write and add a full-sized gradient for every step."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
        ctx.pairs = pairs
        ctx.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor, None]:
        grads, inputs = map(torch.cat, zip(*ctx.pairs, strict=True))
        ctx.pairs.clear()
        return weight_gradient(grads, inputs), None


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: Tensor, weight: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
        ctx.pairs = pairs
        ctx.save_for_backward(state, weight)
        return times_transposed(state, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        state, weight = ctx.saved_tensors
        ctx.pairs.append((grad, state))
        return times_transposed(grad, weight.t()), None, None


def gru_cell(from_input: Tensor, from_state: Tensor, state: Tensor) -> Tensor:
    """nn.GRU's equations, given both products. Gates are in the order reset, update, new."""
    sizes = [2 * state.shape[-1], state.shape[-1]]
    (input_gates, input_new), (state_gates, state_new) = (
        from_input.split(sizes, -1),
        from_state.split(sizes, -1),
    )
    reset, update = torch.sigmoid(input_gates + state_gates).chunk(2, -1)
    return torch.lerp(torch.tanh(torch.addcmul(input_new, reset, state_new)), state, update)


def node_states(gru: nn.GRU, embedded: Tensor, tree: PrefixTree) -> Tensor:
    """nodes x hidden, from the embeddings of `tree.words`."""
    input_weight, state_weight, input_bias, state_bias = gru.parameters()
    inputs = linear(embedded, input_weight, input_bias).index_select(0, tree.word_of_node)
    first, *later = inputs.split(tree.level_sizes)
    pairs: list[tuple[Tensor, Tensor]] = []
    weight, bias = _Collect.apply(state_weight.to(inputs.dtype), pairs), state_bias.to(inputs.dtype)
    levels = [gru_cell(first, bias, first.new_zeros(gru.hidden_size))]
    for from_input, (parents, among) in zip(later, tree.steps, strict=True):
        state = levels[-1].index_select(0, parents)
        from_state = _Step.apply(state, weight, pairs) + bias
        levels.append(gru_cell(from_input, from_state.index_select(0, among), state.index_select(0, among)))
    return torch.cat(levels)
