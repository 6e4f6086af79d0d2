"""The training loop."""

import copy
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from vqa.errors import Stopped, VqaError
from vqa.progress import bar, say
from vqa.trainer.batches import Examples, cut
from vqa.trainer.checkpoints import Checkpoints
from vqa.trainer.gradients import Backpropagation
from vqa.trainer.model.network import Network
from vqa.trainer.optimiser import Adam, average, learning_rate
from vqa.trainer.run import Run
from vqa.trainer.scoring import Marker, answer_all
from vqa.trainer.team import Team

STEPS_BETWEEN_CHECKS_ON_GPU = 20  # a check waits for the device


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects a first SIGTERM or Ctrl-C, so that the loop can save. A second Ctrl-C acts at once."""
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


class Trainer:
    def __init__(self, run: Run, network: Network, examples: Examples, team: Team) -> None:
        config = run.config
        assert config.epochs and config.batch_size and config.weight_decay is not None
        self.run, self.config, self.network, self.examples, self.team = run, config, network, examples, team
        self.epochs, self.batch_size = config.epochs, config.batch_size
        self.questions = len(examples.grids.image_of)
        self.steps_per_epoch = math.ceil(self.questions / self.batch_size)
        self.optimiser = Adam(network, config.weight_decay)
        # What is validated and saved: a moving average of the weights, if the config asks for one.
        self.averaged = copy.deepcopy(network) if config.average_weights else network
        self.checkpoints = Checkpoints(run.path, network, self.averaged, self.optimiser, team.leads)
        self.progress = self.checkpoints.restore()
        self.backpropagate = Backpropagation(network, team.device, config.precision)
        self.shape = None
        # The decoder's steps depend on the answers in a batch, so no one graph can serve it.
        if team.device.type == "cuda" and config.answer == "classifier":
            shares = [share for share in self._shares(self._batches(1)) if len(share)]
            self.shape = examples.shape_for(shares) if shares else None

    def fit(self, val: Examples, table: pa.Table, resumable: bool) -> Iterator[dict[str, Any]]:
        """Train the epochs that remain, and yield each one's record."""
        progress, checkpoints = self.progress, self.checkpoints
        marker = None  # made when first needed, so that it does not delay the first step
        try:
            with _deferred_signals() as signals:
                for epoch in range(len(progress.history) + 1, self.epochs + 1):
                    self._epoch(epoch, signals)
                    answered = answer_all(
                        [(self.averaged, val)], table, self.run.metric, self.team, lambda: bool(signals)
                    )
                    if not answered:
                        self._check(0, signals)
                    marker = marker or Marker(table)
                    yield self._record(epoch, marker.summarise(answered))
                    if epoch == self.epochs or (resumable and checkpoints.affordable):
                        checkpoints.save(progress, resumable)
                checkpoints.wait()
        finally:
            checkpoints.wait()

    def _batches(self, epoch: int) -> list[np.ndarray]:
        return cut(
            self.examples.grids.image_of, self.batch_size, np.random.default_rng([self.config.seed, epoch])
        )

    def _shares(self, batches: list[np.ndarray]) -> list[np.ndarray]:
        return [np.array_split(rows, self.team.size)[self.team.rank] for rows in batches]

    def _epoch(self, epoch: int, signals: list[int]) -> None:
        config, progress, team, network = self.config, self.progress, self.team, self.network.train()
        every = STEPS_BETWEEN_CHECKS_ON_GPU if team.device.type == "cuda" else 1
        batches = self._batches(epoch)[progress.step - (epoch - 1) * self.steps_per_epoch :]
        shares = self._shares(batches)
        stream = self.examples.stream((share for share in shares if len(share)), self.shape)
        steps, losses = self.epochs * self.steps_per_epoch, torch.zeros((), device=team.device)
        weights, averages = list(network.parameters()), list(self.averaged.parameters())
        with bar(f"Epoch {epoch}/{self.epochs}", sum(map(len, batches)), "questions") as advance:
            for rows, share in zip(batches, shares, strict=True):
                start = time.perf_counter()
                progress.step += 1
                if len(share):
                    batch = next(stream)
                    progress.waited += time.perf_counter() - start
                    _seed(team.device, config.seed, progress.step, team.rank)
                    losses += self.backpropagate(batch, len(rows))
                team.sum_gradients(weights)
                self.optimiser.step(progress.step, learning_rate(config, progress.step, steps))
                if config.average_weights:
                    average(averages, weights, min(progress.step, config.average_weights * steps))
                if progress.step % every == 0 or rows is batches[-1]:
                    self._check(losses.item(), signals)
                    losses.zero_()
                progress.seconds += time.perf_counter() - start
                advance(len(rows))

    def _check(self, loss: float, signals: list[int]) -> None:
        """Count the loss; stop or save if it is time to."""
        reports = self.team.gather((loss, max(signals, default=0)))
        self.progress.loss += sum(loss for loss, _ in reports)
        stop = max(number for _, number in reports)
        if not math.isfinite(self.progress.loss):
            self._give_up()
        if stop or self.checkpoints.age > self.config.checkpoint_seconds:
            self._require_finite_weights()
            self.checkpoints.save(self.progress)
        if stop:
            self.checkpoints.wait()
            self.team.gather(None)  # torchrun ends the others as soon as one process exits
            raise Stopped(
                f"Saved at step {self.progress.step:,}. Continue with: --out {self.run.path} --resume", stop
            )

    def _require_finite_weights(self) -> None:
        if not torch.stack([weight.detach().sum() for weight in self.network.parameters()]).isfinite().all():
            self._give_up()

    def _give_up(self) -> None:
        self.checkpoints.save(None)
        kept = (
            f" The best checkpoint, of epoch {self.progress.best['epoch']}, is kept."
            if self.progress.history
            else ""
        )
        raise VqaError(
            f"The loss is not finite at step {self.progress.step:,}.{kept} Train again with a lower --set learning_rate."
        )

    def _record(self, epoch: int, scores: dict[str, Any]) -> dict[str, Any]:
        self._require_finite_weights()
        progress = self.progress
        record = {
            "epoch": epoch,
            "loss": round(progress.loss / self.questions, 6),
            **{key: scores[key] for key in ("accuracy", "top5", "questions")},
            "seconds": round(progress.seconds, 4),
            "data_wait_seconds": round(progress.waited, 4),
        }
        progress.history.append(record)
        if progress.best is record:
            self.checkpoints.keep_as_best()
        self.checkpoints.log(progress)
        say(
            f"Epoch {epoch:>{len(str(self.epochs))}}/{self.epochs}  loss {record['loss']:.3f}  val {record['accuracy']:.2f}  "
            f"top-5 {record['top5']:.2f}  {self.questions / progress.seconds:,.0f} questions/s  "
            f"{progress.waited / progress.seconds:.0%} waiting for data"
        )
        progress.loss = progress.seconds = progress.waited = 0.0
        return record


def _seed(device: torch.device, *parts: int) -> None:
    seed = int(np.random.SeedSequence(parts).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
