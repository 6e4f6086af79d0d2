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
    values, *affine = stored
    (count, side, _, channels), device = values.shape, values.device
    exact = torch.promote_types(dtype, torch.float32)
    edge = (side - torch.arange(0, side, 2, device=device)).clamp(max=2)
    cells = torch.outer(edge, edge).flatten().to(exact)
    peaks, sums = torch.empty(2, count, len(cells), channels, dtype=dtype, device=device)
    step = IMAGES_AT_ONCE_ON_CPU if device.type == "cpu" else count
    for part, peak, total in zip(values.split(step), peaks.split(step), sums.split(step), strict=True):
        if side % 2:  # repeating the last row and column changes neither a window's maximum nor its mean
            part = torch.cat([part, part[:, -1:]], 1)
            part = torch.cat([part, part[:, :, -1:]], 2)
        peak.copy_(_windows(part, torch.maximum))
        total.copy_(_windows(part.to(torch.int16 if affine else exact), torch.add))
    scale, offset = (array[:, None].to(exact) for array in affine) if affine else (1, 0)
    weighted = sums * (cells / 4).to(dtype)[:, None] if side % 2 else sums
    mean = weighted.sum(1, keepdim=True).to(exact) * scale / side**2 + offset
    gain = (mean.square().mean(2, keepdim=True) + 1e-12).rsqrt()
    scale, offset = (scale * gain).to(dtype), (offset * gain).to(dtype)
    torch.addcmul(offset, peaks, scale, out=peaks)
    torch.addcmul(offset, sums, scale / 4, out=sums)
    return Pooled(peaks, sums, (mean * gain)[:, 0], cells)
