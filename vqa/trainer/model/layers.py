"""Dense layers and dropout, on the fastest exact route for the device."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqa.hardware import has_onednn

_ONEDNN = has_onednn()


def _wants_onednn(x: Tensor) -> bool:
    """PyTorch sends fp32 products to MKL, which runs at half oneDNN's speed on AMD processors."""
    return _ONEDNN and x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def times_transposed(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b.T + bias, outside autograd."""
    if _wants_onednn(a) and a.numel():
        return torch.ops.mkldnn._linear_pointwise(a, b, bias, "none", [], "")
    return F.linear(a, b, bias)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return times_transposed(grad.flatten(0, -2).t(), x.flatten(0, -2).contiguous().t())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return times_transposed(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        wants_x, _, wants_bias = ctx.needs_input_grad
        return (
            times_transposed(grad, weight.t()) if wants_x else None,
            weight_gradient(grad, x),
            grad.flatten(0, -2).sum(0) if wants_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _Linear.apply(x, weight, bias) if _wants_onednn(x) else F.linear(x, weight, bias)


def for_each(table: Tensor, index: Tensor) -> Tensor:
    """table[index]. On a GPU, index_select's gradient would add in an order that differs from run to run."""
    return table.index_select(0, index) if table.is_cpu else table[index]


class Dense(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu):
            return super().forward(x)
        # The same distribution: on a CPU, uniform draws are five times faster than Bernoulli ones.
        return x * torch.rand(x.shape).ge_(self.p).div_(1 - self.p).to(x.dtype)


def norm(width: int, wanted: bool) -> nn.Module:
    return nn.LayerNorm(width) if wanted else nn.Identity()
