"""Mixing the two attentions (Eq. 8), read as the mean over the N cells of (N p + P_c + b) H."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from vqa.trainer.config import Config
from vqa.trainer.model.channel import ChannelAttention
from vqa.trainer.model.grid import Pooled
from vqa.trainer.model.layers import for_each
from vqa.trainer.model.spatial import SpatialAttention
from vqa.transfer import upload


@dataclass(frozen=True)
class Seating:
    """Questions laid out as images x seats, so that one product serves all of an image's questions."""

    image_of: Tensor
    seat_of: Tensor  # into the flattened layout; only a CPU uses it
    seats: int

    @staticmethod
    def of(image_of: np.ndarray, device: torch.device) -> Seating:
        counts = np.bincount(image_of)
        seat = np.argsort(np.argsort(image_of, kind="stable")) - (counts.cumsum() - counts)[image_of]
        seats = int(counts.max())
        return Seating(upload(image_of, device), torch.from_numpy(image_of * seats + seat), seats)


def weighted_sums(attention: Tensor, grid: Pooled, seating: Seating) -> Tensor:
    """The sum of p H for each question and glimpse. A CPU is spared the questions x windows x channels tensor."""
    if not attention.is_cpu:
        return torch.bmm(attention.to(grid.means.dtype), grid.means.index_select(0, seating.image_of))
    images, (_, glimpses, windows) = len(grid.means), attention.shape
    seated = attention.new_zeros(images * seating.seats, glimpses, windows).index_copy(
        0, seating.seat_of, attention
    )
    sums = torch.bmm(seated.view(images, -1, windows).to(grid.means.dtype), grid.means)
    return sums.view(images * seating.seats, glimpses, -1).index_select(0, seating.seat_of)


class Mixing(nn.Module):
    def __init__(self, config: Config, channels: int, question: int) -> None:
        super().__init__()
        kind, both = config.attention, config.attention in ("mixed", "hybrid")
        self.spatial = self.channel = None
        if both or kind == "spatial":
            self.spatial = SpatialAttention(
                channels, question, config.attention_width, config.glimpses, config.attention_gain
            )
        if both or kind == "channel":
            self.channel = ChannelAttention(channels, config.reduction)
        self.constant = {"none": 1.0, "hybrid": config.compensation}.get(kind, 0.0)
        self.width = channels * (config.glimpses if self.spatial else 1)

    def forward(self, grid: Pooled, question: Tensor, seating: Seating) -> tuple[Tensor, Tensor | None]:
        """What each question sees (questions x width), and its spatial attention."""
        gate = self.constant + (self.channel(grid.mean) if self.channel else 0)
        seen = for_each(gate * grid.mean, seating.image_of)
        if self.spatial is None:
            return seen, None
        attention = self.spatial(grid, question, seating.image_of)
        return (weighted_sums(attention, grid, seating) + seen[:, None]).flatten(1), attention
