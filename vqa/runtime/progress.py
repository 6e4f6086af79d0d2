"""Messages and progress bars, on stderr. Markup is off, so that users' text stays text."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vqa.runtime.sharing import callers_state_kept

with callers_state_kept():  # rich draws a random number as it loads
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
SECONDS_BETWEEN_LOG_LINES = 30


def printable(text: object) -> str:
    """`text` with terminal control codes spelt out."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], str(text))


def say(message: str, style: str | None = None) -> None:
    console.print(printable(message), style=style)


def warn(message: str) -> None:
    say(f"Warning: {message}", "yellow")


@contextmanager
def silence(silent: bool = True) -> Iterator[None]:
    before = console.quiet
    console.quiet = before or silent
    try:
        yield
    finally:
        console.quiet = before


@contextmanager
def bar(label: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """A bar with rate and time left; in a log file, a line now and then. Yields `advance(count)`."""
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[rate]}", markup=False),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=console.quiet or not console.is_terminal,
    )
    task = progress.add_task(label, total=total, rate="")
    start = logged = time.monotonic()
    done = 0

    def advance(count: int) -> None:
        nonlocal done, logged
        done += count
        now = time.monotonic()
        rate = max(done, 1) / max(now - start, 1e-9)
        speed = f"{rate:,.1f} {unit}/s" if rate >= 1 else f"{60 * rate:.1f} {unit}/min"
        progress.update(task, completed=done, rate=speed)
        if progress.disable and now - logged > SECONDS_BETWEEN_LOG_LINES:
            logged = now
            say(f"{label}: {done:,}/{total:,}, {speed}, {(total - done) / rate:,.0f} s left")

    with progress:
        yield advance
