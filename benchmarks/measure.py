"""Timing whole commands, and printing Markdown tables."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

VQA = [sys.executable, "-m", "vqa"]


@dataclass
class Measured:
    seconds: float = 0.0
    result: dict = field(default_factory=dict)
    memory: list[int] = field(default_factory=list)  # anonymous bytes of all its processes, over time


def run(command: list, watch: bool = False, until: Callable[[], bool] | None = None, **options) -> Measured:
    """Run a command that prints JSON, by the wall clock. With `until`, kill it as soon as that holds."""
    measured, start = Measured(), time.perf_counter()
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        process = psutil.Popen(list(map(str, command)), stdout=out, stderr=errors, **options)
        while (watch or until) and process.poll() is None and not (until and until()):
            with suppress(psutil.Error):
                usage = [p.memory_info() for p in [process, *process.children(recursive=True)]]
                measured.memory.append(sum(u.rss - getattr(u, "shared", 0) for u in usage))
            time.sleep(0.1)
        stopped = until and process.poll() is None
        if stopped:
            process.kill()
        status = process.wait()
        measured.seconds = time.perf_counter() - start
        out.seek(0)
        errors.seek(0)
        if not stopped:
            if status:
                raise subprocess.SubprocessError(errors.read().decode())
            measured.result = json.load(out)
    return measured


def vqa(*arguments, **options) -> Measured:
    return run([*VQA, *arguments, "--json"], **options)


def row(*cells) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))
