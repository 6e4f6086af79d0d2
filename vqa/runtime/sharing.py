"""Sharing a machine with other programs, and a process with its caller."""

import ctypes
import os
import random
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
lazy import getpass
lazy import tempfile
lazy from pathlib import Path

lazy import psutil
lazy import torch
lazy from filelock import FileLock

from vqa.runtime.machine import (
    allowed_cores,
    cores,
    keep_freed_memory,
    limit_kernel_caches,
    return_freed_memory,
)

SECONDS_BETWEEN_LOOKS = 0.1
PIXELS_A_LANE, LANES = 32_000_000, 8


@contextmanager
def callers_state_kept() -> Iterator[None]:
    """Undo what libraries do to the environment and to `random`."""
    environment, generator = dict(os.environ), random.getstate()
    try:
        yield
    finally:
        random.setstate(generator)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment.items() - os.environ.items())


@contextmanager
def computing() -> Iterator[None]:
    """Fit torch to the cores that this process really gets."""
    with callers_state_kept():
        keep_freed_memory()
        limit_kernel_caches()
        before, done = torch.get_num_threads(), threading.Event()
        threads = min(before, cores())
        if threads != before:
            torch.set_num_threads(threads)
        threading.Thread(target=_sleep_when_crowded, args=(threads, done), daemon=True).start()
        try:
            yield
        finally:
            done.set()
            if threads != before:
                torch.set_num_threads(before)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects a first SIGTERM or Ctrl-C, so that work can be saved. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _room() -> float:
    """Core-seconds so far that this process used, or could have used."""
    allowed = allowed_cores()
    return time.process_time() + sum(
        getattr(times, kind, 0)
        for core, times in enumerate(psutil.cpu_times(percpu=True))
        if core in allowed
        for kind in ("idle", "iowait", "steal")
    )


def _sleep_when_crowded(threads: int, done: threading.Event) -> None:
    """While other programs leave fewer cores than `threads`, have OpenMP's threads sleep between operations.

    They spin by default. That is a quarter faster on an idle machine, and several times slower on a busy one.
    OMP_WAIT_POLICY is read only as torch loads, but libgomp also stops spinning for as long as it has more
    threads than cores. So an idle team is kept meanwhile. The work is divided as before: no result changes.
    """
    if threads < 2 or os.name != "posix":
        return
    try:
        openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return  # other runtimes yield their cores unasked
    owner = None  # the thread whose team is idle
    room, clock, free = _room(), time.monotonic(), float(threads)
    while not done.wait(SECONDS_BETWEEN_LOOKS):
        before, room, clock = (room, clock), _room(), time.monotonic()
        free = (free + (room - before[0]) / (clock - before[1])) / 2
        if not owner and free < threads - 0.3:
            owner = ThreadPoolExecutor(1, "idle-team")
            owner.submit(openmp.GOMP_parallel, openmp.omp_get_thread_num, None, len(allowed_cores()) + 1, 0)
        elif owner and free > threads - 0.15:
            owner.shutdown()
            owner = None
    if owner:
        owner.shutdown()


@contextmanager
def room_for(pixels: int) -> Iterator[None]:
    """Large pictures take turns, so that all workers on a machine hold no more than one of the largest."""
    if pixels <= PIXELS_A_LANE // 2:
        yield
        return
    count = min(LANES, -(-pixels // PIXELS_A_LANE))
    first = threading.get_native_id() % (LANES - count + 1)
    with ExitStack() as held:
        for lane in range(first, first + count):  # in one order for all, so that none waits for ever
            held.enter_context(FileLock(Path(tempfile.gettempdir(), f"vqa-{getpass.getuser()}-{lane}.lock")))
        held.callback(return_freed_memory)
        yield
