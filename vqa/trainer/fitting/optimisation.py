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


class Average:
    """A moving average of the weights that train. Unless it is `wanted`, it is those weights themselves."""

    def __init__(self, model: nn.Module, wanted: bool) -> None:
        self._model, self.wanted = model, wanted
        self._live: list[Tensor] = [w for w in model.parameters() if w.requires_grad and wanted]
        self._means = [weight.detach().clone() for weight in self._live]

    @torch.no_grad()
    def update(self, memory: float) -> None:
        """It remembers about `memory` steps."""
        if self._means:
            torch.foreach.lerp_(self._means, self._live, 1 / max(1, memory))

    def state_dict(self) -> dict[str, Tensor]:
        means = dict(zip(self._live, self._means, strict=True))
        return {k: means.get(v, v).detach() for k, v in self._model.state_dict(keep_vars=True).items()}

    @torch.no_grad()
    def exchange(self) -> None:
        """Put the average into the model or, the second time, take it out again."""
        for live, mean in zip(self._live, self._means, strict=True):
            held = live.clone()
            live.copy_(mean)
            mean.copy_(held)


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
