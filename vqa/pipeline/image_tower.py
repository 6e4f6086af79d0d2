"""An image tower's grid, and what it gives in the space that it shares with text."""

from pathlib import Path

import torch
from open_clip.transformer import VisionTransformer
from timm.layers import AttentionPoolLatent
from torch import Tensor, nn
from torch.nn import functional as F

from vqa.data.recipe import Recipe
from vqa.data.towers import Tower
from vqa.runtime.backends import Backend
from vqa.runtime.errors import VqaError, out_of_memory


class ImageTower:
    """Normalised pixels to the grid, the pooled vector and the aligned cells. Channels come first."""

    def __init__(self, recipe: Recipe, file: Path | None, backend: Backend, dtype: torch.dtype) -> None:
        opened = Tower(recipe, "visual", file, backend, dtype)
        self._tower, self._running = opened.network, opened.running
        self._attended = torch.empty(0)  # what the last block's attention was given
        if isinstance(self._tower, VisionTransformer):
            self._tower.transformer.resblocks[-1].ln_1.register_forward_hook(self._note)

    def _note(self, _: nn.Module, __: object, output: Tensor) -> None:
        self._attended = output

    def _aligned(self, grid: Tensor, pooled: Tensor) -> Tensor:
        """For each cell, the vector that the tower's last attention would give if it looked at that cell alone."""
        tower, (count, _, height, width) = self._tower, grid.shape
        if isinstance(tower, VisionTransformer) and tower.attn_pool is None:
            alone = self._attended[:, 1:].flatten(0, 1)[:, None]
            cells = tower.ln_post(tower.transformer.resblocks[-1].attn(alone).float()) @ tower.proj
        elif isinstance(
            pool := getattr(getattr(tower, "trunk", None), "attn_pool", None), AttentionPoolLatent
        ):
            alone = grid.flatten(2).mT.flatten(0, 1)[:, None]
            cells = tower.head(tower.trunk.head(tower.trunk.fc_norm(pool(alone))))
        else:
            return F.normalize(pooled.float())[..., None, None]
        return F.normalize(cells.float().view(count, height, width, -1), dim=3).permute(0, 3, 1, 2)

    def __call__(self, pixels: Tensor) -> list[Tensor]:
        with self._running():
            found = self._tower.forward_intermediates(pixels, indices=1, normalize_intermediates=True)
            grid, pooled = found["image_intermediates"][-1], found["image_features"]
            return [grid, pooled, self._aligned(grid, pooled)]


@torch.no_grad()
def measure(recipe: Recipe, file: Path | None, backend: Backend) -> tuple[int, int, int]:
    """The grid's side and channels, and the pooled vector's width."""
    tower = ImageTower(recipe, file, backend, torch.float32)
    try:
        grid, pooled, _ = tower(torch.zeros(1, 3, recipe.size, recipe.size))
    except (RuntimeError, AssertionError, ValueError, AttributeError, TypeError) as error:
        if out_of_memory(error):
            raise
        raise VqaError(
            f"{recipe.backbone} gives no grid at {recipe.size} px ({error}). Leave --size out."
        ) from error
    return grid.shape[2], grid.shape[1], pooled.shape[1]
