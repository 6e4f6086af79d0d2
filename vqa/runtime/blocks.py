"""Fast blocks: each stands in for plain PyTorch only after it has given the same results on this device."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from vqa.runtime.backends import Backend
from vqa.runtime.progress import warn

TOLERANCE = 1e-3  # of the largest value; TF32's rounding stays below it


@dataclass(frozen=True)
class Block:
    """`trial(backend, fast)` computes a small example in one form or the other, from the same random numbers."""

    name: str
    trial: Callable[[Backend, bool], Sequence[Tensor]]

    def offered(self, backend: Backend) -> bool:
        return self.name in backend.blocks and not backend.plain

    def works(self, backend: Backend) -> bool:
        """Whether to swap it in. The first call decides, and warns if it steps aside."""
        return self.offered(backend) and _proven(self, backend)

    def fault(self, backend: Backend) -> str | None:
        def results(fast: bool) -> list[Tensor]:
            with backend.seeded(0), backend.autocast(None), backend.repeatable(exact=True):
                return [tensor.detach().float().cpu() for tensor in self.trial(backend, fast)]

        try:
            with torch.inference_mode(False), torch.enable_grad():
                for fast, plain in zip(results(True), results(False), strict=True):
                    if (
                        fast.shape != plain.shape
                        or not (fast - plain).abs().max() <= TOLERANCE * plain.abs().max()
                    ):
                        return "its results differ from the plain block's"
        except Exception as error:  # a private call may go, or change its arguments, in any release of torch
            return first_line(error)
        return None


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0][:160]}"


def step_aside(name: str, reason: str) -> None:
    warn(f"The fast {name} is off ({reason}). Plain PyTorch does its work, more slowly.")


@cache
def _proven(block: Block, backend: Backend) -> bool:
    if reason := block.fault(backend):
        step_aside(block.name, reason)
    return not reason


def with_gradients(output: Tensor, inputs: Iterable[Tensor]) -> list[Tensor]:
    """For a trial: a value, and its gradients along a fixed direction."""
    direction = torch.arange(output.numel(), device=output.device).cos().view(output.shape)
    return [output, *torch.autograd.grad((output * direction).sum(), list(inputs))]
