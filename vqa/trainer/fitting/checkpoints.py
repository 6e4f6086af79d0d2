"""Saving and restoring the state of training."""

import json
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec
from torch import Tensor, nn

from vqa.data.files import write_text
from vqa.runtime.processes import ProcessGroup
from vqa.trainer.fitting.optimisation import Adam, Average
from vqa.trainer.runs import run

MOST_TIME_SAVING = 0.05
Files = list[tuple[str, dict[str, Tensor], object]]  # each one's name, tensors and note


class Progress(msgspec.Struct):
    """With the weights and Adam's moments, all that a resumed run needs: the order of batches and every
    random draw follow from the seed and the step."""

    step: int = 0
    history: list[run.Epoch] = []
    # Of the epoch under way:
    loss: float = 0.0
    seconds: float = 0.0
    waited: float = 0.0

    @property
    def best(self) -> run.Epoch:
        return run.best_epoch(self.history)


class Checkpoints:
    """Writes in a thread, from copies. The file to resume from goes last, so the others are never behind it."""

    def __init__(
        self, folder: Path, model: nn.Module, averaged: Average, optimiser: Adam, group: ProcessGroup
    ) -> None:
        self.folder, self.writes, self._backend = folder, group.leads, group.backend
        self._model, self._averaged, self._optimiser = model, averaged, optimiser
        self._best: dict[str, Tensor] | None = None
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._saved_at, self._cost = time.monotonic(), 0.0

    @property
    def _state(self) -> dict[str, Tensor]:
        unaveraged = self._model.state_dict(prefix="unaveraged/") if self._averaged.wanted else {}
        return self._averaged.state_dict() | self._optimiser.state | unaveraged

    def _snapshot(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        arrived = self._backend.download([tensor.contiguous() for tensor in tensors.values()])
        return dict(zip(tensors, arrived(), strict=True))

    def restore(self) -> Progress:
        if not (self.folder / run.RESUME).exists():
            return Progress()
        tensors, note = run.load_tensors(self.folder / run.RESUME)
        state = self._state
        if differing := {(k, t.shape) for k, t in state.items()} ^ {(k, t.shape) for k, t in tensors.items()}:
            raise run.misfit(self.folder / run.RESUME, f"see {min(differing)[0]}")
        for name, tensor in state.items():
            tensor.copy_(tensors[name])
        return msgspec.convert(note, Progress)

    def keep_as_best(self) -> None:
        self._best = self._snapshot(self._averaged.state_dict()) if self.writes else None

    @property
    def age(self) -> float:
        return time.monotonic() - self._saved_at

    @property
    def affordable(self) -> bool:
        """Whether saving now keeps to a small share of the time. On short epochs, not every one is saved."""
        return (self._writing is None or self._writing.done()) and self.age * MOST_TIME_SAVING >= self._cost

    def save(self, progress: Progress | None, resumable: bool = True) -> None:
        """The best weights so far and, with `progress`, the present ones."""
        self.wait()
        self._saved_at = time.monotonic()
        if not self.writes:
            return
        files: Files = [(run.BEST, self._best, None)] if self._best else []
        if progress and resumable:
            state = self._snapshot(self._state)
            weights = {name: state[name] for name in self._averaged.state_dict()}
            files += [(run.LAST, weights, None), (run.RESUME, state, msgspec.to_builtins(progress))]
        self._best = None
        self._writing = self._thread.submit(self._write, files, progress is not None, resumable)

    def _write(self, files: Files, whole: bool, resumable: bool) -> None:
        for name, tensors, note in files:
            run.save_tensors(self.folder / name, tensors, note)
        for name in [run.STARTING, *([] if resumable else [run.RESUME, run.LAST])] if whole else []:
            (self.folder / name).unlink(missing_ok=True)
        self._cost = time.monotonic() - self._saved_at

    def log(self, progress: Progress) -> None:
        if self.writes:
            write_text(self.folder / run.METRICS, "".join(json.dumps(r) + "\n" for r in progress.history))

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
