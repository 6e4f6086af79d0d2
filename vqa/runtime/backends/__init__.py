"""The one place that knows which device there is. Finding a CPU does not import torch."""

import re
from dataclasses import replace
from functools import cache

from vqa.runtime.backends.base import Backend
from vqa.runtime.backends.cpu import Cpu
from vqa.runtime.backends.cuda import Cuda, Rocm
from vqa.runtime.backends.mps import Mps
from vqa.runtime.errors import VqaError, out_of_memory
from vqa.runtime.progress import warn

ACCELERATORS: tuple[type[Backend], ...] = (Cuda, Rocm, Mps)


def find(device: str) -> list[Backend]:
    """The devices that `--device` allows, the best first. As in PyTorch, `cuda` covers ROCm."""
    if not (asked := re.fullmatch(r"auto|cpu|mps|(?:cuda|rocm)(?::(\d+))?", device := str(device))):
        raise VqaError(f"--device cannot be {device!r}. Choose from: auto, cpu, cuda, cuda:N, rocm, mps.")
    name = device.partition(":")[0]
    found = [
        kind(index)
        for kind in ACCELERATORS
        if name in ("auto", kind.kind, kind.name.lower())
        for index in range(kind.count())
        if asked[1] is None or index == int(asked[1])
    ]
    if not found and name not in ("auto", "cpu"):
        raise VqaError(
            f"--device {device}: PyTorch sees no such GPU here. Use --device cpu, or see: vqa doctor"
        )
    return found or [Cpu()]


@cache
def fault(backend: Backend) -> str | None:
    """Why this device cannot compute. PyTorch also lists those whose driver or architecture is too old for it."""
    try:
        backend.start()
    except (RuntimeError, AssertionError) as error:
        if out_of_memory(error):
            raise
        return f"This PyTorch cannot use {backend}: {str(error).strip().partition('\n')[0]}"
    return None


def choose(device: str = "auto", plain: bool = False) -> Backend:
    """The first allowed device that works. With `plain`, it swaps no block in."""
    for backend in find(device):
        if not (problem := fault(backend)):
            backend.enter()
            return replace(backend, plain=plain)
        if device != "auto":
            raise VqaError(f"{problem} Install a build that suits it, or use --device cpu.")
        warn(f"{problem} Going on without it.")
    return Cpu(plain=plain)


def for_worker(device: str) -> str:
    """`--device` for a local worker, which sees only its own card, whatever that card's number is here."""
    return str(device).partition(":")[0]
