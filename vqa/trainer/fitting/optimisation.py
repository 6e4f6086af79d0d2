"""Adam with decoupled weight decay, its schedule, and weight averaging."""

import torch
from torch import Tensor, nn

from vqa.runtime.backends import Backend
from vqa.trainer.config import Config
from vqa.trainer.fast.optimiser import stepper

WARM_UP = 0.1


def learning_rate(config: Config, step: int, steps: int) -> float:
    """At `step`, counted from 1. One cycle rises for a tenth of the run, then falls in a straight line."""
    if config.schedule == "constant":
        return config.learning_rate
    return config.learning_rate * min(
        1, step / (WARM_UP * steps), (steps - step + 1) / ((1 - WARM_UP) * steps)
    )


@torch.no_grad()
def average(averaged: nn.Module, latest: nn.Module, memory: float) -> None:
    """One update of a moving average that remembers about `memory` steps. Buffers are copied."""
    torch.foreach.lerp_(list(averaged.parameters()), list(latest.parameters()), 1 / max(1, memory))
    for old, new in zip(averaged.buffers(), latest.buffers(), strict=True):
        old.copy_(new)


class Adam:
    """The moments, by the names that a checkpoint gives them."""

    def __init__(self, model: nn.Module, weight_decay: float, backend: Backend) -> None:
        self.weights: dict[str, Tensor] = dict(model.named_parameters())
        self.state = {
            f"{m}/{name}": torch.zeros_like(w) for m in ("mean", "square") for name, w in self.weights.items()
        }
        self._decay, self._step, self._device = weight_decay, stepper(backend), backend.device

    def step(self, step: int, rate: float) -> None:
        for matrices in (True, False):  # biases and gains do not decay
            if names := [
                k for k, w in self.weights.items() if w.grad is not None and (w.ndim > 1) == matrices
            ]:
                moments = ([self.state[f"{m}/{name}"] for name in names] for m in ("mean", "square"))
                counts = list(torch.full((len(names),), step - 1.0, device=self._device))
                self._step(
                    [self.weights[k] for k in names],
                    *moments,
                    counts,
                    lr=rate,
                    weight_decay=self._decay * matrices,
                )
        for weight in self.weights.values():
            weight.grad = None
