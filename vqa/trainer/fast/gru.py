"""nn.GRU's equations, over just the states that a batch needs. A node is one state; level n has read n + 1 inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqa.runtime.backends import Backend
from vqa.runtime.blocks import Block, with_gradients
from vqa.trainer.model.recurrent import Pooling, TokenGRU, gru_cell

Linear = Callable[..., Tensor]
Rows = Tensor | slice


class _Collect(torch.autograd.Function):
    """Passes a weight and a bias on. Backwards, forms their gradients at once from what each step left
    in `pairs`, where autograd would write and add a full-sized gradient for every step."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, pairs: dict, linear: Linear) -> tuple[Tensor, Tensor]:
        ctx.pairs, ctx.linear = pairs, linear
        ctx.set_materialize_grads(False)
        return weight.view_as(weight), bias.view_as(bias)

    @staticmethod
    def backward(ctx: Any, direct: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        """Only a gradient of a gradient reaches the weight directly."""
        grads, inputs = map(torch.cat, zip(*ctx.pairs.values(), strict=True))
        ctx.pairs.clear()
        collected = ctx.linear(grads.t(), inputs.t())
        return collected if direct is None else collected + direct, grads.sum(0), None, None


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: Tensor, weight: Tensor, bias: Tensor, pairs: dict, linear: Linear) -> Tensor:
        ctx.pairs, ctx.linear = pairs, linear
        ctx.save_for_backward(state, weight)
        return linear(state, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        state, weight = ctx.saved_tensors
        ctx.pairs[id(ctx)] = grad, state
        return ctx.linear(grad, weight.t()), None, None, None, None


def _take(table: Tensor, rows: Rows) -> Tensor:
    if isinstance(rows, slice):
        return table[rows]
    return table.index_select(0, rows.flatten()).view(*rows.shape, -1)


def _states(gru: Any, linear: Linear, inputs: Sequence[Tensor], steps: Sequence[tuple[Rows, Rows]]) -> Tensor:
    """`inputs` are each level's input products. A step is its parents in the level above, and each node's among them."""
    first, pairs = inputs[0], dict[int, Any]()
    bias = gru.bias_hh_l0.type_as(first)
    shared = _Collect.apply(gru.weight_hh_l0.type_as(first), bias, pairs, linear)
    levels = [gru_cell(first, bias.expand_as(first), first.new_zeros(len(first), gru.hidden_size))]
    for from_input, (parents, among) in zip(inputs[1:], steps, strict=True):
        state = _take(levels[-1], parents)
        from_state = _Step.apply(state, *shared, pairs, linear)
        levels.append(gru_cell(from_input, _take(from_state, among), _take(state, among)))
    return torch.cat(levels)


def token_forward(
    linear: Linear, gru: Any, embedding: nn.Module, tokens: Tensor, pooling: Pooling = None
) -> Tensor:
    """A node for each distinct prefix, as a state depends only on the words so far. Questions share their
    openings ("what color is the"), so this halves the work; padding costs nothing."""
    gaps = ((tokens != 0).int().diff() > 0).any() or not tokens[:, 0].all()
    if gaps or type(embedding) is not nn.Embedding or embedding.scale_grad_by_freq:
        return TokenGRU.forward(gru, embedding, tokens, pooling)
    order = np.lexsort(tokens.numpy().T[::-1])
    ranked = tokens.numpy()[order]
    starts = np.ones(ranked.shape, bool)  # where a prefix differs from the one above it
    starts[1:] = np.logical_or.accumulate(ranked[1:] != ranked[:-1], axis=1)
    starts &= ranked != 0
    place, sizes = starts.cumsum(0) - 1, starts.sum(0)  # within the level
    node_at = np.empty(ranked.shape, np.int64)  # past a question's end, its last node
    node_at[order] = np.maximum.accumulate(np.where(ranked != 0, place + sizes.cumsum() - sizes, 0), axis=1)
    parents = (torch.from_numpy(place[starts[:, n], n - 1]) for n in range(1, np.count_nonzero(sizes)))
    words, word_of_node = torch.from_numpy(ranked.T[starts.T]).unique(return_inverse=True)
    inputs = _take(linear(embedding(words), gru.weight_ih_l0, gru.bias_ih_l0), word_of_node)
    steps = [level.unique(return_inverse=True) for level in parents]
    states = _states(gru, linear, inputs.split(sizes[sizes > 0].tolist()), steps)
    at = torch.from_numpy(node_at)
    if pooling != "max":
        return _take(states, at[:, -1] if pooling else at)
    with torch.no_grad():  # find each maximum first, so that only the winners take part in the backward pass
        winners = at.gather(1, _take(states, at).max(1).indices)
    return states.gather(0, winners)


def forward(linear: Linear, gru: Any, input: Any, hx: Tensor | None = None) -> tuple[Any, Tensor]:
    """For a padded tensor, one layer and one direction; anything else is left to nn.GRU."""
    suits = isinstance(input, Tensor) and input.ndim == 3 and input.shape[2] == gru.input_size and hx is None
    if not suits or gru.num_layers > 1 or gru.bidirectional or not gru.bias or min(input.shape) < 2:
        return nn.GRU.forward(gru, input, hx)
    by_step = input.transpose(0, 1) if gru.batch_first else input
    inputs = linear(by_step, gru.weight_ih_l0, gru.bias_ih_l0).unbind()
    steps = [(slice(None), slice(None))] * (len(inputs) - 1)
    states = _states(gru, linear, inputs, steps).unflatten(0, by_step.shape[:2])
    return states.transpose(0, 1) if gru.batch_first else states, states[-1:].clone()


def _trial(backend: Backend, fast: bool) -> list[Tensor]:
    words, gru = nn.Embedding(6, 4), TokenGRU(4, 8)
    tokens = torch.tensor([[2, 3, 4, 0], [2, 3, 0, 0], [5, 0, 0, 0], [2, 5, 4, 0]])
    read = token_forward(F.linear, gru, words, tokens, "max") if fast else gru(words, tokens, "max")
    states = (forward(F.linear, gru, words(tokens)) if fast else nn.GRU.forward(gru, words(tokens)))[0]
    return with_gradients(read[:, None] + states, [words.weight, *gru.parameters()])


GRU = Block("GRU", _trial)
