"""What this machine has. Importing this module does not import torch."""

import ctypes
import math
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

lazy import torch

from vqa.errors import VqaError

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def cores() -> int:
    """How many cores this process can keep busy, under its affinity and any container's quota."""
    count = os.process_cpu_count() or 1
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # version 1, or 2
        for level in (Path(group), *Path(group).parents):
            folder = CGROUPS / controllers / level.relative_to("/")
            with suppress(OSError, ValueError):  # no such controller, or no limit
                quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count


def gpus(device: str) -> list[int]:
    """The CUDA devices that `--device` asks for; none means the CPU."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise VqaError(f"--device cannot be {device!r}. Choose from: auto, cpu, cuda, cuda:N.")
    found = [] if device == "cpu" else list(range(_gpu_count()))
    if ":" in device:
        found = [index for index in found if index == int(device.partition(":")[2])]
    if device.startswith("cuda") and not found:
        raise VqaError(f"--device {device}: PyTorch sees no such GPU here. Use --device cpu.")
    return found


def _gpu_count() -> int:
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return 0  # no driver, which spares a coordinator the import of torch
    return torch.cuda.device_count()


def pick_device(device: str, position: int = 0) -> torch.device:
    """The device for the process at `position` among those on this machine."""
    found = gpus(device)
    if not found:
        return torch.device("cpu")
    torch.cuda.set_device(found[position % len(found)])
    return torch.device("cuda", torch.cuda.current_device())


def has_bf16(device: torch.device) -> bool:
    """Whether bfloat16 runs in hardware. Where it is emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return has_onednn() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default each big tensor is mapped and faulted in afresh,
    which costs more than most arithmetic on it."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 1 << 30)
        libc.mallopt(trim_threshold, 1 << 30)


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def limit_kernel_caches() -> None:
    """Batches vary in shape, and oneDNN's caches of a thousand kernels would scatter through the heap."""
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "96")
