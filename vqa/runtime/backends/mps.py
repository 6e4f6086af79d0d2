"""Apple's GPUs, in float32."""

import sys

lazy import torch

from vqa.runtime.backends.base import Backend


class Mps(Backend):
    name, kind = "MPS", "mps"
    batch_pixels = 8 * 448**2  # its memory is the host's

    @classmethod
    def count(cls) -> int:
        return int(sys.platform == "darwin" and torch.backends.mps.is_available())

    def release(self) -> None:
        torch.mps.empty_cache()

    def seed(self, seed: int) -> None:
        super().seed(seed)
        torch.mps.manual_seed(seed)
