"""A faster matrix product for linear layers, in both stages."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from vqa.runtime.backends import Backend
from vqa.runtime.blocks import Block, with_gradients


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


class Everywhere(TorchFunctionMode):
    """For a library's network, which may call F.linear outside any nn.Linear."""

    def __torch_function__(self, call: Callable[..., Any], _: Any, given: Any = (), named: Any = None) -> Any:
        return (linear if call is F.linear and not named else call)(*given, **named or {})


def _linear_trial(backend: Backend, fast: bool) -> list[Tensor]:
    layer, x = nn.Linear(24, 16), torch.randn(3, 5, 24, requires_grad=True)
    return with_gradients(linear_forward(layer, x) if fast else layer(x), [x, *layer.parameters()])


LINEAR = Block("oneDNN linear", _linear_trial)
