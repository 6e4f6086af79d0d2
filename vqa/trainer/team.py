"""The processes of a data-parallel run under `torchrun`. Without it, a team of one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed, nn

from vqa.errors import VqaError
from vqa.hardware import pick_device
from vqa.progress import silence


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """Every member's value, in order of rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def sum_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        if self.size > 1:
            jobs = []
            for parameter in parameters:
                parameter.grad = (
                    torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.contiguous()
                )
                jobs.append(distributed.all_reduce(parameter.grad, async_op=True))
            for job in jobs:
                job.wait()


@contextmanager
def assemble(device: str) -> Iterator[Team]:
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ["WORLD_SIZE"]) == 1:
        yield Team(pick_device(device))
        return
    place = pick_device(device, int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if place.type == "cuda" else "gloo")
    try:
        with silence(distributed.get_rank() > 0):
            yield Team(place, distributed.get_rank(), distributed.get_world_size())
    except RuntimeError as error:
        if "gloo" not in str(error).lower() and not isinstance(error, distributed.DistError):
            raise
        raise VqaError("Another process of this run stopped. See its message, then use --resume.") from error
    finally:
        distributed.destroy_process_group()
