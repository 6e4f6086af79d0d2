"""Views of a batch that never make its float grids, nor a grid for each question."""

from collections.abc import Callable
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from vqa.runtime.backends import Backend
from vqa.runtime.blocks import Block, with_gradients
from vqa.trainer.loader.batch import Batch, Pooled


def _windows(x: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    rows = combine(x[:, 0::2], x[:, 1::2])
    return combine(rows[:, :, 0::2], rows[:, :, 1::2]).flatten(1, 2)


class PoolsStored(Batch):
    pictures_at_once = 1 << 20

    @cached_property
    def pooled(self) -> Pooled:
        """uint8 is pooled first and scaled afterwards. That is exact, as no scale is negative."""
        values, affine = self.stored[0], self.affine
        (count, side, _, channels), device, full = values.shape, values.device, self.references[1].dtype
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else full
        peaks, sums = (
            values.new_empty(count, ((side + 1) // 2) ** 2, channels, dtype=dtype) for _ in range(2)
        )
        for part, peak, total in zip(
            *(x.split(self.pictures_at_once) for x in (values, peaks, sums)), strict=True
        ):
            if side % 2:  # repeating the last row and column changes neither a window's maximum nor its mean
                part = torch.cat([part, part[:, -1:]], 1)
                part = torch.cat([part, part[:, :, -1:]], 2)
            peak.copy_(_windows(part, torch.maximum))
            total.copy_(_windows(part.to(torch.int16 if affine else full), torch.add))
        edge = (side - torch.arange(0, side, 2, device=device)).clamp(max=2).to(dtype) / 2
        weighted = sums * torch.outer(edge, edge).view(-1, 1) if side % 2 else sums
        mean = weighted.sum(1).to(full) / side**2
        if not affine:
            return Pooled(peaks, sums.div_(4), mean)
        scale, offset = (part[:, None].to(dtype) for part in affine)
        torch.addcmul(offset, peaks, scale, out=peaks)
        return Pooled(peaks, torch.addcmul(offset, sums, scale / 4, out=sums), mean * affine[0] + affine[1])


class SumsByPicture(Batch):
    def weighted_sum(self, weights: Tensor, cells: Tensor) -> Tensor:
        """Questions are laid out as pictures x places, so that one product serves all of a picture's."""
        so_far = F.one_hot(self.image_of, len(cells)).cumsum(0)
        places = int(so_far[-1].max())
        at = self.image_of * places + so_far.gather(1, self.image_of[:, None])[:, 0] - 1
        laid_out = weights.new_zeros(len(cells) * places, *weights.shape[1:]).index_copy(0, at, weights)
        sums = laid_out.view(len(cells), -1, cells.shape[1]).type_as(cells) @ cells
        return sums.view(len(laid_out), -1, cells.shape[2]).index_select(0, at)


def _example(kind: type[Batch], backend: Backend) -> Batch:
    stored = [torch.randint(256, (3, 5, 5, 8), dtype=torch.uint8), torch.rand(3, 8), torch.randn(3, 8)]
    image_of = torch.tensor([1, 0, 2, 1])
    return kind(image_of, image_of, stored, [image_of, torch.ones(4)], 1, [], []).to(backend.device)


def _sum_trial(backend: Backend, fast: bool) -> list[Tensor]:
    inputs = [torch.randn(shape).to(backend.device).requires_grad_() for shape in [(4, 2, 5), (3, 5, 8)]]
    return with_gradients(_example(SumsByPicture if fast else Batch, backend).weighted_sum(*inputs), inputs)


POOLING = Block("pooling", lambda backend, fast: _example(PoolsStored if fast else Batch, backend).pooled)
WEIGHTED_SUM = Block("weighted sum", _sum_trial)


def batch_class(backend: Backend) -> type[Batch]:
    views = {POOLING: PoolsStored, WEIGHTED_SUM: SumsByPicture}
    return _combined(
        tuple(view for block, view in views.items() if block.works(backend)), backend.cached_pictures
    )


@cache
def _combined(views: tuple[type[Batch], ...], pictures_at_once: int) -> type[Batch]:
    return type("Batch", (*views, Batch), {"pictures_at_once": pictures_at_once})
