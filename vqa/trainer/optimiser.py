"""Adam with decoupled weight decay, its schedule, and weight averaging."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from vqa.trainer.config import Config

WARM_UP = 0.1


def learning_rate(config: Config, step: int, steps: int) -> float:
    """At `step`, counted from 1. One cycle rises for a tenth of the run, then falls in a straight line."""
    if config.schedule == "constant":
        return config.learning_rate
    return config.learning_rate * min(
        1, step / (WARM_UP * steps), (steps - step + 1) / ((1 - WARM_UP) * steps)
    )


@torch.no_grad()
def average(averaged: Sequence[Tensor], latest: Sequence[Tensor], memory: float) -> None:
    """One update of a moving average that remembers about `memory` steps."""
    torch.foreach.lerp_(list(averaged), list(latest), 1 / max(1, memory))


class Adam:
    """torch.optim.AdamW, fused, in its functional form: that class imports the compiler, for a second."""

    def __init__(self, model: nn.Module, weight_decay: float) -> None:
        self.parameters = dict(model.named_parameters())
        self.weight_decay = weight_decay
        self.state = {
            f"{m}/{name}": torch.zeros_like(p)
            for m in ("mean", "square")
            for name, p in self.parameters.items()
        }

    @torch.no_grad()
    def step(self, step: int, rate: float) -> None:
        for matrices in (True, False):  # biases and gains do not decay
            chosen: dict[str, Tensor] = {
                name: p.grad.contiguous()
                for name, p in self.parameters.items()
                if p.grad is not None and (p.ndim > 1) == matrices
            }
            if chosen:
                weights: list[Tensor] = [self.parameters[name] for name in chosen]
                adamw(
                    weights,
                    list(chosen.values()),
                    [self.state[f"mean/{name}"] for name in chosen],
                    [self.state[f"square/{name}"] for name in chosen],
                    [],
                    list(
                        torch.full((len(chosen),), step - 1.0, device=weights[0].device)
                    ),  # it counts them up
                    fused=True,
                    lr=rate,
                    beta1=0.9,
                    beta2=0.999,
                    weight_decay=self.weight_decay if matrices else 0.0,
                    eps=1e-8,
                    amsgrad=False,
                    maximize=False,
                )
        for parameter in self.parameters.values():
            parameter.grad = None
