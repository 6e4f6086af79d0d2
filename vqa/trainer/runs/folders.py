"""Choosing a run's folder, and making sure that nothing there is overwritten."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path

from vqa.data.files import AnyPath
from vqa.data.locks import exclusive, is_litter
from vqa.runtime.errors import VqaError
from vqa.trainer.runs.run import DESCRIPTION, STARTING, TRAINED_ON, VOCABULARY, Run

RUNS, LOCK = Path("runs"), ".lock"


def _latest() -> Path:
    runs = sorted(RUNS.glob(f"*/{DESCRIPTION}"), key=lambda file: file.stat().st_mtime_ns)
    if not runs:
        raise VqaError(f"There is no run under {RUNS}/ to resume. Pass its folder as --out.")
    return runs[-1].parent.absolute()


def locate(out: AnyPath | None, resume: bool) -> tuple[Path | None, Run | None]:
    """The folder to train into, unless a new one is needed, and the run there to go on with."""
    path = Path(out).absolute() if out else _latest() if resume else None
    return path, Run.open(path) if path and resume and (path / DESCRIPTION).exists() else None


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


def _require_vacant(path: Path) -> None:
    """Empty, but for what a run leaves that dies before it has begun."""
    if (path / DESCRIPTION).exists():
        raise VqaError(f"{path} holds a run. Continue it with --resume, or choose another --out.")
    early = (STARTING, TRAINED_ON, VOCABULARY) if (path / STARTING).exists() else ()
    if path.exists() and (
        path.is_file()
        or not all(entry.name in early or is_litter(entry, path / LOCK) for entry in path.iterdir())
    ):
        raise VqaError(f"{path} exists and is not a run. Choose another --out.")


@contextmanager
def claimed(path: Path, fresh: bool) -> Iterator[None]:
    if fresh:
        _require_vacant(path)  # before anything is put there
    path.mkdir(parents=True, exist_ok=True)
    with exclusive(path / LOCK, path):
        if fresh:
            _require_vacant(path)
            (path / STARTING).touch()
        yield
