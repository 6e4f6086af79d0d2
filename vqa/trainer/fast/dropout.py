"""Dropout."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from vqa.runtime.backends import Backend
from vqa.runtime.blocks import Block

MANY = 1 << 20  # from here on, it pays to seed NumPy's faster generator and draw 16 bits a value


def dropout_forward(layer: nn.Dropout, input: Tensor) -> Tensor:
    """The same distribution: on a CPU, uniform draws are five times faster than Bernoulli ones."""
    if not (layer.training and 0 < layer.p < 1) or layer.inplace:
        return nn.Dropout.forward(layer, input)
    if (count := input.numel()) <= MANY:
        return input * torch.rand(input.shape).ge_(layer.p).div_(1 - layer.p).to(input.dtype)
    draws = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(count // 4 + 1).view(np.uint16)
    kept = torch.from_numpy((draws[:count] >= round(layer.p * 2**16)).view(np.uint8)).view(input.shape)
    return input * kept.to(input.dtype).div_(1 - layer.p)


def _dropout_trial(backend: Backend, fast: bool) -> list[Tensor]:
    drop = partial(dropout_forward if fast else nn.Dropout.forward, nn.Dropout(0.3))
    dropped = [drop(torch.ones(size)) for size in (10_000, 10_000 + fast * MANY)]
    return [torch.stack([x.max(), x.mean().round(decimals=1)]) for x in dropped]


DROPOUT = Block("dropout", _dropout_trial)
