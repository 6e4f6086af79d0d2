"""Mixing the two attentions (Eq. 8), read as the mean over the N cells of (N p + P_c + b) H."""

from torch import Tensor, nn

from vqa.trainer.config import Config
from vqa.trainer.loader.batch import Batch, Sizes
from vqa.trainer.model.channel import ChannelAttention
from vqa.trainer.model.spatial import SpatialAttention


class Mixing(nn.Module):
    def __init__(self, sizes: Sizes, question: int, config: Config) -> None:
        super().__init__()
        kind, both = config.attention, config.attention in ("mixed", "hybrid")
        self.spatial = SpatialAttention(sizes, question, config) if both or kind == "spatial" else None
        self.channel = (
            ChannelAttention(sizes.channels, config.reduction) if both or kind == "channel" else None
        )
        self.constant = {"none": 1.0, "hybrid": config.compensation}.get(kind, 0.0)
        self.width = sizes.channels * (config.glimpses if self.spatial else 1)

    def forward(
        self, batch: Batch, question: Tensor, prior: Tensor | float = 0
    ) -> tuple[Tensor, Tensor | None]:
        """What each question sees (questions x width), and any spatial attention on the windows."""
        # H is the grid times one number a picture, so that every backbone's features have one magnitude.
        scale = (batch.pooled.mean.square().mean(1, keepdim=True) + 1e-12).rsqrt()
        mean = batch.pooled.mean * scale
        seen = batch.per_question((self.constant + (self.channel(mean) if self.channel else 0)) * mean)
        if self.spatial is None:
            return seen, None
        attention = self.spatial(batch, scale, question, prior)
        glimpses = batch.weighted_sum(attention * batch.per_question(scale)[:, None], batch.pooled.means)
        return (glimpses + seen[:, None]).flatten(1), attention

    def shown(self, attention: Tensor | None) -> Tensor | None:
        """On the cells, when answering."""
        return (
            self.spatial.on_cells(attention)
            if self.spatial and attention is not None and not self.training
            else None
        )
