"""A Dask cluster, started on loopback or joined, and a bounded way to run tasks on it."""

import logging
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

import dask
from distributed import Client, KilledWorker, Nanny, Scheduler, SpecCluster, get_worker
from distributed.comm import CommClosedError
from distributed.system import MEMORY_LIMIT

from vqa.runtime import backends
from vqa.runtime.errors import VqaError
from vqa.runtime.machine import cores
from vqa.runtime.progress import say

MOST_CPU_WORKERS = 16
_THREADS = "VQA_WORKER_THREADS"
_SETTINGS = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.tick.interval": "500ms",
    "distributed.scheduler.allowed-failures": 5,
    # Dask's default makes glibc hand memory back at once, which slows large tensors down.
    "distributed.nanny.pre-spawn-environ": {},
}
# Ctrl-C reaches the whole process group. The coordinator alone acts on it, and ends the workers.
_IGNORE_CTRL_C = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"


def worker_threads() -> int:
    """How many cores this worker may use."""
    return int(os.environ.get(_THREADS, 0)) or get_worker().state.nthreads


def unseen(path: object, host: str | None = None) -> VqaError:
    host = host or socket.gethostname()
    return VqaError(f"A worker on {host} cannot see {path}. Mount it at the same path on every worker.")


def _local_workers(
    device: str, workers: int | None, tasks: int, slots: int, memory: float
) -> dict[int, dict[str, Any]]:
    places = backends.find(device)
    shares = min(cores(), MOST_CPU_WORKERS, max(1, int(MEMORY_LIMIT / memory)))
    usual = shares if places[0].shares_cores else len(places)
    count = min(workers or usual, tasks)
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "nthreads": slots,
        "memory_limit": 0,  # Dask would count mapped files as used memory
        "silence_logs": logging.CRITICAL,
        "preload": [_IGNORE_CTRL_C],
    }
    specs = {}
    for index in range(count):
        env = {_THREADS: str(max(1, cores() // count)), **places[index % len(places)].environment()}
        specs[index] = {"cls": Nanny, "options": {**options, "env": env}}
    return specs


@contextmanager
def _main_left_alone() -> Iterator[None]:
    """Keep new workers from importing the caller's script, so that it needs no `__main__` guard."""
    main = sys.modules["__main__"]
    before, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = before


@contextmanager
def connect(
    scheduler: str | None, device: str, workers: int | None, tasks: int, slots: int, memory: float
) -> Iterator[Client]:
    """A client of `scheduler`, or else of a local worker for each GPU or share of the cores.

    Each worker runs `slots` of the `tasks` at once, and is expected to need `memory` bytes.
    """
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_SETTINGS))
        target: Any = scheduler
        if scheduler is None:
            stack.enter_context(_main_left_alone())
            listen = {"host": "127.0.0.1", "port": 0, "dashboard": False, "dashboard_address": "127.0.0.1:0"}
            target = SpecCluster(
                _local_workers(device, workers, tasks, slots, memory),
                {"cls": Scheduler, "options": listen},
                silence_logs=logging.CRITICAL,
            )
            stack.enter_context(target)
        try:
            client = stack.enter_context(Client(target, timeout=10, set_as_default=False))
        except (OSError, ValueError) as error:
            raise VqaError(
                f"No Dask scheduler answers at {scheduler}. Check the address ({error})."
            ) from error
        if not client.nthreads():
            say("Waiting for a worker to join the scheduler.")
        yield client


def run_tasks[T](
    client: Client, function: Callable[..., T], calls: Iterable[tuple[Any, ...]], slots: int
) -> Iterator[T]:
    """Results as they come. Only `slots` tasks a worker are in flight, however many workers there are
    just now: that keeps memory flat, and a dying worker takes few tasks with it."""
    waiting = iter(calls)
    flying: set[Any] = set()
    finished: SimpleQueue[Any] = SimpleQueue()
    while True:
        try:
            room = slots * max(1, len(client.nthreads())) - len(flying)
            for call in islice(waiting, max(0, room)):
                flying.add(future := client.submit(function, *call, pure=False))
                future.add_done_callback(finished.put)
            if not flying:
                return
            flying.remove(future := finished.get(timeout=1))
            yield future.result()
        except Empty:
            continue  # to look for new workers
        except KilledWorker as error:
            raise VqaError(
                "Workers keep dying, most often for lack of memory. Run the command again with fewer --workers."
            ) from error
        except (ImportError, RuntimeError) as error:
            if not isinstance(error, ImportError) and "deserializ" not in str(error):
                raise
            raise VqaError(
                "The scheduler or a worker cannot load vqa. Install this version on all of them."
            ) from error
        except (CancelledError, ConnectionError, CommClosedError) as error:
            raise VqaError(
                "The Dask scheduler went away. Run the command again; finished work is kept."
            ) from error
