"""The host's own cores."""

import platform

lazy import torch

from vqa.runtime.backends.base import Backend
from vqa.runtime.machine import cores


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


class Cpu(Backend):
    name, kind, collectives = "CPU", "cpu", "gloo"
    shares_cores = True
    batch_pixels = 448**2  # so that the activations stay in the cache
    cached_pictures = 8
    tasks_at_once, answers_at_once, steps_between_checks = 2, 256, 1

    def __str__(self) -> str:
        return "the CPU"

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def blocks(self) -> frozenset[str]:
        onednn = {"oneDNN linear", "oneDNN convolution"} if has_onednn() else set()
        return super().blocks | {"GRU", "dropout", "weighted sum"} | onednn

    def describe(self) -> str:
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        return f"{name}, {cores()} cores, {torch.backends.cpu.get_cpu_capability()}"

    def start(self) -> None:
        pass

    @property
    def training_half(self) -> torch.dtype | None:
        """Where bfloat16 is emulated, it is slower than float32."""
        return torch.bfloat16 if has_onednn() and torch.cpu.get_capabilities().get("avx512_bf16") else None
