"""Eq. 3: the grid pooled by 2, which is all of an image that the model needs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

IMAGES_AT_ONCE_ON_CPU = 8  # so that the steps of pooling stay in the cache


@dataclass(frozen=True)
class Pooled:
    peaks: Tensor  # images x windows x channels: each window's maximum
    means: Tensor  # the same shape: each window's mean
    mean: Tensor  # images x channels: the mean over all cells
    cells: Tensor  # windows: how many cells each holds; fewer than 4 at the edge of an odd grid


def _windows(x: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    rows = combine(x[:, 0::2], x[:, 1::2])
    return combine(rows[:, :, 0::2], rows[:, :, 1::2]).flatten(1, 2)


def pool(stored: list[Tensor], dtype: torch.dtype) -> Pooled:
    """From stored rows (`images x h x w x c`, then any scale and offset). Each image is divided by the
    root mean square of its mean vector, so that every backbone's features arrive at one magnitude.

    uint8 is pooled first and scaled afterwards. That is exact, as no scale is negative.
    """
    count, side, _, channels = stored[0].shape
    device, exact = stored[0].device, torch.promote_types(dtype, torch.float32)
    edge = (side - torch.arange(0, side, 2, device=device)).clamp(max=2)
    cells = torch.outer(edge, edge).flatten().to(exact)
    peaks, means = torch.empty(2, count, len(cells), channels, dtype=dtype, device=device)
    overall = torch.empty(count, channels, dtype=exact, device=device)
    step = IMAGES_AT_ONCE_ON_CPU if device.type == "cpu" else count
    for part in (slice(start, start + step) for start in range(0, count, step)):
        values, *affine = (array[part] for array in stored)
        scale, offset = (a[:, None] for a in affine) if affine else torch.eye(2, device=device)[0]
        if side % 2:  # repeating the last row and column changes neither a window's maximum nor its mean
            values = torch.cat([values, values[:, -1:]], 1)
            values = torch.cat([values, values[:, :, -1:]], 2)
        sums = _windows(values.to(torch.int16 if affine else exact), torch.add).to(exact)
        weighted = sums * (cells / 4)[:, None] if side % 2 else sums
        mean = weighted.sum(1, keepdim=True) * scale / side**2 + offset
        gain = (mean.square().mean(2, keepdim=True) + 1e-12).rsqrt()
        scale, offset, overall[part] = scale * gain, offset * gain, (mean * gain)[:, 0]
        peaks[part] = _windows(values, torch.maximum).to(exact).mul_(scale).add_(offset)
        means[part] = sums.mul_(scale / 4).add_(offset)
    return Pooled(peaks, means, overall, cells)
