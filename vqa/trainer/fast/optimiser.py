"""AdamW's step, on moments that the caller holds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from vqa.runtime.backends import Backend
from vqa.runtime.blocks import Block

Tensors = list[Tensor]


def _plain(weights: Tensors, means: Tensors, squares: Tensors, counts: Tensors, **options: Any) -> None:
    optimiser = torch.optim.AdamW(weights, **options)
    for weight, mean, square, count in zip(weights, means, squares, counts, strict=True):
        optimiser.state[weight] = {"step": count.cpu(), "exp_avg": mean, "exp_avg_sq": square}
    optimiser.step()


@torch.no_grad()
def _fused(weights: Tensors, means: Tensors, squares: Tensors, counts: Tensors, **options: Any) -> None:
    """The same kernel as that class with `fused=True`, which spends seconds on importing the compiler."""
    gradients: Any = [weight.grad for weight in weights]
    usual: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
    adamw(weights, gradients, means, squares, [], counts, fused=True, **usual, **options)


def _trial(backend: Backend, fast: bool) -> Tensors:
    weight, gradient, mean, square = (x.clone() for x in torch.rand(4, 6, 5).to(backend.device))
    weight.grad = gradient
    if fast:
        _fused([weight], [mean], [square], [weight.new_full((), 2)], lr=0.1, weight_decay=0.5)
        return [weight, mean, square]
    mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2  # that class's equations
    return [0.95 * weight - 0.1 * mean / (1 - 0.9**3) / (square / (1 - 0.999**3)).sqrt(), mean, square]


OPTIMISER = Block("optimiser", _trial)


def stepper(backend: Backend) -> Callable[..., None]:
    return _fused if OPTIMISER.works(backend) else _plain
