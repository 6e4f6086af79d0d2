"""A batch's loss and gradients."""

from functools import partial

import torch
from torch import Tensor

from vqa.hardware import has_bf16
from vqa.replay import Replay
from vqa.trainer.batches import Batch
from vqa.trainer.model.network import Network


def _differentiate(network: Network, half: bool, batch: Batch, count: Tensor) -> tuple[Tensor, ...]:
    with torch.autocast(count.device.type, torch.bfloat16, enabled=half):
        loss = network.head.loss(network(batch.inputs)[0], *batch.targets)
    return loss.detach(), *torch.autograd.grad(loss / count, list(network.parameters()), allow_unused=True)


class Backpropagation:
    def __init__(self, network: Network, device: torch.device, precision: str) -> None:
        self.device, self.half = device, precision == "auto" and has_bf16(device)
        self._weights = list(network.parameters())
        self._plain = partial(_differentiate, network, self.half)
        self._replayed = Replay(self._plain)

    def __call__(self, batch: Batch, count: int) -> Tensor:
        """The summed loss. Each weight's `grad` becomes that of the loss divided by `count`."""
        differentiate = self._replayed if batch.padded else self._plain
        loss, *gradients = differentiate(batch, torch.full((), count, device=self.device))
        for weight, gradient in zip(self._weights, gradients, strict=True):
            weight.grad = gradient
        return loss
