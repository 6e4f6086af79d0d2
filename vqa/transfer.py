"""Copies to and from a GPU that overlap its work. On a CPU they copy no more than they must."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor


@cache
def _side_stream(device: torch.device, direction: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _finish(stream: torch.cuda.Stream) -> Callable[[], None]:
    """A function that waits for what the stream holds now, asleep, so that its core can decode."""
    return stream.record_event(torch.cuda.Event(blocking=True)).synchronize


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """For small arrays. The copy queues behind the device's work, and the caller does not wait."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def upload_rows(rows: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Large arrays, stacked. The copy runs beside the device's work, and only the calling thread waits."""
    if device.type != "cuda":
        return upload(np.stack(rows), device)
    stream = _side_stream(device, "up")
    with torch.cuda.stream(stream):
        pinned = torch.empty(
            len(rows), *rows[0].shape, dtype=getattr(torch, rows[0].dtype.name), pin_memory=True
        )
        np.stack(rows, out=pinned.numpy())
        moved = pinned.to(device, non_blocking=True)
    moved.record_stream(torch.cuda.default_stream(device))  # where it will be used
    _finish(stream)()
    return moved


def download(tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    """Start copies to main memory, after the work queued so far. The function returned waits for them."""
    device = tensors[0].device
    if device.type != "cuda":
        copies = [tensor.clone() for tensor in tensors]
        return lambda: copies
    stream = _side_stream(device, "down")
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # into pinned memory
    for tensor in tensors:
        tensor.record_stream(stream)
    finish = _finish(stream)

    def arrived() -> list[Tensor]:
        finish()
        return copies

    return arrived
