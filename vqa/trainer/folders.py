"""Choosing a run's folder, and making sure that nothing there is overwritten."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path

from vqa.data.files import exclusive
from vqa.errors import VqaError
from vqa.trainer.run import DESCRIPTION

RUNS, LOCK = Path("runs"), ".lock"


def latest() -> Path:
    runs = sorted(RUNS.glob(f"*/{DESCRIPTION}"), key=lambda file: file.stat().st_mtime_ns)
    if not runs:
        raise VqaError(f"There is no run under {RUNS}/ to resume. Pass its folder as --out.")
    return runs[-1].parent.absolute()


def new(dataset: str) -> Path:
    name = f"{dataset}-{datetime.now():%Y%m%d-%H%M%S}"
    for number in count(1):
        path = RUNS.absolute() / (name if number == 1 else f"{name}-{number}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return path


@contextmanager
def claimed(path: Path, fresh: bool) -> Iterator[None]:
    if fresh and path.exists() and not (path / LOCK).exists() and (path.is_file() or any(path.iterdir())):
        raise VqaError(f"{path} exists. Choose another --out or, if it is a run, continue it with --resume.")
    path.mkdir(parents=True, exist_ok=True)
    with exclusive(path / LOCK, path):
        if fresh and (path / DESCRIPTION).exists():
            raise VqaError(f"{path} holds a run. Continue it with --resume, or choose another --out.")
        yield
