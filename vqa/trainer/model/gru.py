"""nn.GRU's equations, run over just the states that a batch needs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqa.trainer.model.layers import linear, times_transposed, weight_gradient
from vqa.trainer.model.nodes import Nodes, Rows

Pairs = list[tuple[Tensor, Tensor]]


class _Collect(torch.autograd.Function):
    """Passes a weight and a bias on. Backwards, forms their gradients at once from what their users left
    in `pairs`, where autograd would write and add a full-sized gradient for every step."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, pairs: Pairs) -> tuple[Tensor, Tensor]:
        ctx.pairs = pairs
        ctx.set_materialize_grads(False)
        return weight.view_as(weight), bias.view_as(bias)

    @staticmethod
    def backward(ctx: Any, *_: None) -> tuple[Tensor, Tensor, None]:
        grads, inputs = map(torch.cat, zip(*ctx.pairs, strict=True))
        ctx.pairs.clear()
        return weight_gradient(grads, inputs), grads.sum(0), None


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: Tensor, weight: Tensor, bias: Tensor, pairs: Pairs) -> Tensor:
        ctx.pairs = pairs
        ctx.save_for_backward(state, weight)
        return times_transposed(state, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        state, weight = ctx.saved_tensors
        ctx.pairs.append((grad, state))
        return times_transposed(grad, weight.t()), None, None, None


def gru_cell(from_input: Tensor, from_state: Tensor, state: Tensor) -> Tensor:
    """One step, given both products. Gates are in the order reset, update, new."""
    if state.is_cuda:  # nn.GRUCell's kernel: the lines below in one launch
        return torch.ops.aten._thnn_fused_gru_cell(from_input, from_state, state)[0]
    sizes = [2 * state.shape[-1], state.shape[-1]]
    (input_gates, input_new), (state_gates, state_new) = (
        from_input.split(sizes, -1),
        from_state.split(sizes, -1),
    )
    reset, update = torch.sigmoid(input_gates + state_gates).chunk(2, -1)
    return torch.lerp(torch.tanh(torch.addcmul(input_new, reset, state_new)), state, update)


def _take(table: Tensor, rows: Rows) -> Tensor:
    return table[rows] if isinstance(rows, slice) else table.index_select(0, rows)


def node_states(gru: nn.GRU, embedded: Tensor, nodes: Nodes) -> Tensor:
    """nodes x hidden, from the embeddings of `nodes.words`."""
    input_weight, state_weight, input_bias, state_bias = gru.parameters()
    factors: list[Tensor] = [embedded, input_weight]
    if not embedded.is_cpu:  # tensor cores want rows of a multiple of 8, which 300 and 620 are not
        factors = [F.pad(factor, (0, -gru.input_size % 8)) for factor in factors]
    first, *later = _take(linear(factors[0], factors[1], input_bias), nodes.word_of_node).split(
        nodes.level_sizes
    )
    pairs: Pairs = []
    bias = state_bias.to(first.dtype)
    shared = _Collect.apply(state_weight.to(first.dtype), bias, pairs)
    levels = [gru_cell(first, bias.expand_as(first), first.new_zeros(len(first), gru.hidden_size))]
    for from_input, (parents, among) in zip(later, nodes.steps, strict=True):
        state = _take(levels[-1], parents)
        from_state = _Step.apply(state, *shared, pairs)
        levels.append(gru_cell(from_input, _take(from_state, among), _take(state, among)))
    return torch.cat(levels)
