"""Linear layers and dropout."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqa.runtime.backends import Backend
from vqa.runtime.blocks import Block, with_gradients

MANY = 1 << 20  # from here on, it pays to seed NumPy's faster generator and draw 16 bits a value


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (wants_x, wants_weight, wants_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(grad, weight.t()) if wants_x else None,
            linear(grad.t(), x.contiguous().t()) if wants_weight else None,
            grad.sum(0) if wants_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """PyTorch sends float32 products to MKL, which runs at half oneDNN's speed on AMD processors."""
    suits = x.dtype == weight.dtype == torch.float32 and x.numel() and x.shape[-1] == weight.shape[1]
    if not suits or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    flat = _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias)
    return flat if x.ndim == 2 else flat.view(*x.shape[:-1], -1)


def linear_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)


def dropout_forward(layer: nn.Dropout, input: Tensor) -> Tensor:
    """The same distribution: on a CPU, uniform draws are five times faster than Bernoulli ones."""
    if not (layer.training and 0 < layer.p < 1) or layer.inplace:
        return nn.Dropout.forward(layer, input)
    if (count := input.numel()) <= MANY:
        return input * torch.rand(input.shape).ge_(layer.p).div_(1 - layer.p).to(input.dtype)
    draws = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(count // 4 + 1).view(np.uint16)
    kept = torch.from_numpy((draws[:count] >= round(layer.p * 2**16)).view(np.uint8)).view(input.shape)
    return input * kept.to(input.dtype).div_(1 - layer.p)


def _linear_trial(backend: Backend, fast: bool) -> list[Tensor]:
    layer, x = nn.Linear(24, 16), torch.randn(3, 5, 24, requires_grad=True)
    return with_gradients(linear_forward(layer, x) if fast else layer(x), [x, *layer.parameters()])


def _dropout_trial(backend: Backend, fast: bool) -> list[Tensor]:
    drop = partial(dropout_forward if fast else nn.Dropout.forward, nn.Dropout(0.3))
    dropped = [drop(torch.ones(size)) for size in (10_000, 10_000 + fast * MANY)]
    return [torch.stack([x.max(), x.mean().round(decimals=1)]) for x in dropped]


LINEAR, DROPOUT = Block("oneDNN linear", _linear_trial), Block("dropout", _dropout_trial)
