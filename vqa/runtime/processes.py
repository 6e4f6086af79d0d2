"""The processes of a data-parallel run under `torchrun`. Without it, a group of one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from vqa.runtime import backends
from vqa.runtime.errors import Stopped, VqaError
from vqa.runtime.progress import silence


@dataclass(frozen=True)
class ProcessGroup:
    backend: backends.Backend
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

    def sum_gradients(self, weights: Iterable[Tensor]) -> None:
        jobs = []
        for weight in weights if self.size > 1 else ():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            jobs.append(distributed.all_reduce(weight.grad, async_op=True))
        for job in jobs:
            job.wait()

    def copy_from_leader(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            distributed.broadcast(tensor, 0)


def _own_backend(device: str, plain: bool) -> backends.Backend:
    """No process may fall back to the CPU alone, or share a GPU: the others would wait for it for ever."""
    found = [backend for backend in backends.find(device) if backend.collectives]
    if not found or found[0].shares_cores:
        return backends.choose("cpu", plain)
    if (here := int(os.environ["LOCAL_WORLD_SIZE"])) > len(found):
        raise VqaError(
            f"{here} processes would share {len(found)} GPUs under --device {device}. "
            f"Pass --nproc-per-node {len(found)} to torchrun, or allow more GPUs."
        )
    own = found[int(os.environ["LOCAL_RANK"])]
    return backends.choose(f"{own.kind}:{own.index}", plain)


@contextmanager
def join(device: str, plain: bool) -> Iterator[ProcessGroup]:
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ["WORLD_SIZE"]) == 1:
        yield ProcessGroup(backends.choose(device, plain))
        return
    backend = _own_backend(device, plain)
    distributed.init_process_group(
        backend.collectives, device_id=None if backend.shares_cores else backend.device
    )
    try:
        with silence(distributed.get_rank() > 0):
            yield ProcessGroup(backend, distributed.get_rank(), distributed.get_world_size())
    except Stopped:
        distributed.destroy_process_group()
        raise
    except RuntimeError as error:
        if "gloo" not in str(error).lower() and not isinstance(error, distributed.DistError):
            raise
        raise VqaError(
            f"The processes of this run lost touch. If another one stopped, see its message. Then use --resume. ({' '.join(str(error).split())[:600]})"
        ) from error
    # Only when all have got here: after one's failure, this would wait for the others' unfinished exchanges.
    distributed.destroy_process_group()
