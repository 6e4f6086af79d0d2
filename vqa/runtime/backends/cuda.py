"""NVIDIA's and AMD's GPUs, which PyTorch drives through one interface. Copies overlap their work."""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy import torch

from vqa.runtime.backends.base import Backend
from vqa.runtime.machine import cores
from vqa.runtime.progress import warn

SPARE_BYTES, SPARE_SHARE = 8e9, 0.2  # left for activations: whichever is more
_warn_once = cache(warn)


@cache
def _side_stream(device: torch.device, direction: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _finish(stream: torch.cuda.Stream) -> Callable[[], None]:
    """A function that waits for what the stream holds now, asleep, so that its core can decode."""
    return stream.record_event(torch.cuda.Event(blocking=True)).synchronize


def _float32(value: Any) -> Any:
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        return value.float()
    if isinstance(value, tuple):
        return tuple(map(_float32, value))
    return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def _in_float32(backend: Backend, forward: Callable[..., Any], *given: Any, **named: Any) -> Any:
    with backend.autocast(None):
        return forward(*_float32(given), **{k: _float32(v) for k, v in named.items()})


class Cuda(Backend):
    name, kind, collectives = "CUDA", "cuda", "nccl"
    selectors: tuple[str, ...] = (
        "CUDA_VISIBLE_DEVICES",
    )  # the variables that hide cards; the first that is set counts

    @staticmethod
    def has_driver() -> bool:
        try:
            ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        except OSError:
            return False
        return True

    @classmethod
    def count(cls) -> int:
        if not cls.has_driver() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return 0  # which spares a coordinator the import of torch
        if not getattr(torch.version, "hip" if cls is Rocm else "cuda"):
            _warn_once(
                f"This machine has a driver for {cls.name}, but PyTorch {torch.__version__} is not built for it."
            )
            return 0
        return torch.cuda.device_count()

    @property
    def blocks(self) -> frozenset[str]:
        return super().blocks | {"graph", "cuDNN convolution"}

    def describe(self) -> str:
        card = torch.cuda.get_device_properties(self.index)
        version = torch.version.hip or torch.version.cuda
        return f"{card.name}, {card.total_memory / 1e9:.0f} GB, capability {card.major}.{card.minor}, {self.name} {version}"

    def environment(self) -> dict[str, str]:
        visible = next(filter(None, map(os.environ.get, self.selectors)), None)
        return dict.fromkeys(self.selectors, visible.split(",")[self.index] if visible else str(self.index))

    def start(self) -> None:
        self.enter()
        super().start()
        column = torch.ones(1, 2, 1, device=self.device)
        try:
            torch.bmm(column, column.mT)
        except (
            Exception
        ):  # PyTorch sends such products to Triton, which needs a C compiler and Python's headers
            torch.backends.python_native.triton.enabled = False  # type: ignore[attr-defined]
            torch.bmm(column, column.mT)

    def enter(self) -> None:
        torch.cuda.set_device(self.index)  # or a new thread would open a context on card 0

    def release(self) -> None:
        torch.cuda.empty_cache()

    @property
    def training_half(self) -> torch.dtype | None:
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else None

    @property
    def inference_half(self) -> torch.dtype:
        return torch.float16

    @contextmanager
    def repeatable(self, exact: bool) -> Iterator[None]:
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=not exact):
            yield

    def place[Module: torch.nn.Module](self, model: Module) -> Module:
        """Autocast would run cuDNN's recurrent layers in float16, where unscaled gradients vanish."""
        for layer in model.modules():
            if isinstance(layer, torch.nn.RNNBase):
                layer.forward = partial(_in_float32, self, layer.forward)
        return super().place(model)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        torch.cuda.manual_seed(seed)

    @property
    def readers(self) -> int:
        return min(8, cores())

    def has_room(self, size: int) -> bool:
        self.release()  # or what an earlier run in this process freed would count as used
        free, total = torch.cuda.mem_get_info(self.index)
        return size < free - max(SPARE_BYTES, SPARE_SHARE * total)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """The copy queues behind the device's work, and the caller does not wait."""
        return torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)

    def upload_rows(self, rows: Sequence[np.ndarray]) -> torch.Tensor:
        """The copy runs beside the device's work, and only the calling thread waits."""
        stream = _side_stream(self.device, "up")
        with torch.cuda.stream(stream):
            dtype = getattr(torch, rows[0].dtype.name)
            pinned = torch.empty(len(rows), *rows[0].shape, dtype=dtype, pin_memory=True)
            np.stack(rows, out=pinned.numpy())
            moved = pinned.to(self.device, non_blocking=True)
        moved.record_stream(torch.cuda.default_stream(self.device))  # where it will be used
        _finish(stream)()
        return moved

    def download(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        stream = _side_stream(self.device, "down")
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            copies = [
                tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors
            ]  # into pinned memory
        for tensor in tensors:
            tensor.record_stream(stream)
        finish = _finish(stream)

        def arrived() -> list[torch.Tensor]:
            finish()
            return copies

        return arrived


class Rocm(Cuda):
    name = "ROCm"
    selectors = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")

    @staticmethod
    def has_driver() -> bool:
        return Path("/dev/kfd").exists()

    @property
    def blocks(self) -> frozenset[str]:
        return super().blocks - {"cuDNN convolution", "graph"}  # MIOpen's recurrent layers may allocate
