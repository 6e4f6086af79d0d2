"""`vqa train`: from a store and a config to a run folder."""

import threading
from contextlib import nullcontext
from typing import Any

from torch import nn

from vqa.data.caveats import Caveats
from vqa.data.files import AnyPath
from vqa.data.splits import Splits
from vqa.data.store import Store
from vqa.runtime.backends import Backend
from vqa.runtime.errors import explained, optional
from vqa.runtime.processes import ProcessGroup, join
from vqa.runtime.progress import say
from vqa.runtime.sharing import computing
from vqa.trainer.config import Config
from vqa.trainer.fast.swap import swap_in
from vqa.trainer.fitting import plans
from vqa.trainer.fitting.gradients import rehearse
from vqa.trainer.fitting.loop import Trainer
from vqa.trainer.runs import folders
from vqa.trainer.runs.models import AnyModel
from vqa.trainer.runs.run import Epoch, Run, best_epoch
from vqa.trainer.settings import Settings

_one_at_a_time = threading.Lock()  # runs in one process would share its random generator


class Trained(Caveats):
    run: str
    dataset: str
    model: str
    accuracy: float
    top5: float
    best_epoch: int
    epochs: int
    questions: int
    training_questions: int
    answer_coverage: float
    questions_per_second: float
    data_wait_percent: float


@explained
def train(
    features: AnyPath | Store | None = None,
    dataset: str | None = None,
    config: Config | AnyPath | None = None,
    set: Settings = (),
    *,
    model: AnyModel | None = None,
    weights: AnyPath | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    out: AnyPath | None = None,
    resume: bool = False,
    device: str = "auto",
    plain: bool = False,
    tensorboard: bool = False,
    resumable: bool = True,
) -> Trained:
    """Train one model. With `resume`, whatever is left out comes from the run at `out`, or the latest run.

    Without `resumable`, a finished run keeps only its best weights.
    """
    logger = optional("torch.utils.tensorboard", "tensorboard") if tensorboard else None
    with _one_at_a_time, computing(), join(device, plain) as group:
        path, old = folders.locate(out, resume)
        model = model if model or old else plans.usual_model(config, features)
        source, settings = plans.settle(old, model, config, set, epochs, seed)
        splits = plans.divide(old, features, dataset, settings)
        plan = plans.make(splits, settings, source, old, group.backend, weights)
        if old and plans.is_over(old, plan.run):
            return _summary(old, splits, old.history)
        with group.backend.seeded(settings.seed), group.backend.repeatable(settings.precision == "fp32"):
            network, run = _initial(plan, group.backend), plan.run
            run.path = path or group.gather(folders.new(splits.dataset) if group.leads else run.path)[0]
            with folders.claimed(run.path, fresh=old is None) if group.leads else nullcontext():
                history = _fit(plan, network, group, logger, resumable)
        return _summary(run, splits, history)


def _initial(plan: plans.Plan, backend: Backend) -> nn.Module:
    """Built on the CPU, so that every device and process starts from the same weights."""
    network = plan.run.untrained()
    if plan.word_weights:
        plan.word_weights.copy_into(network)
    swap_in(network, backend)
    if not plan.run.description.model.built_in:
        rehearse(network, swap_in(plan.run.untrained(), backend), plan.examples, plan.run.config.precision)
    return network


def _fit(
    plan: plans.Plan, network: nn.Module, group: ProcessGroup, logger: Any, resumable: bool
) -> list[Epoch]:
    run, splits = plan.run, plan.splits
    trainer = Trainer(run, network, plan.examples, group)
    if group.leads:
        run.save(splits.trained_on)
    kind = f"{len(splits.held_out):,} held-out images" if splits.held_out else "the val split"
    say(
        f"Training {run.description.model.name}, {sum(p.numel() for p in network.parameters()) / 1e6:.1f} M weights, on {group.backend}, into {run.path}\n"
        f"{len(splits.train):,} questions of {splits.dataset}; {len(splits.val):,} to validate, from {kind}. "
        f"{len(run.vocabulary.answers):,} answers cover {run.description.answer_coverage:.1f}% of the training questions."
    )
    with logger.SummaryWriter(run.path / "tensorboard") if logger and group.leads else nullcontext() as logs:
        for record in trainer.fit(plan.val_examples, plan.val, resumable):
            if logs:
                for key in ("loss", "accuracy", "top5"):
                    logs.add_scalar(key, record[key], record["epoch"])
    return trainer.progress.history


def _summary(run: Run, splits: Splits, history: list[Epoch]) -> Trained:
    best, seconds = best_epoch(history), sum(record["seconds"] for record in history)
    return {
        "run": str(run.path),
        "dataset": splits.dataset,
        "model": str(run.description.model),
        "accuracy": best["accuracy"],
        "top5": best["top5"],
        "best_epoch": best["epoch"],
        "epochs": len(history),
        "questions": len(splits.val),
        "overlap": splits.overlap(splits.trained_on, splits.val).report(),
        "left_out_by_limit": splits.left_out("val"),
        "training_questions": len(splits.train),
        "answer_coverage": run.description.answer_coverage,
        "questions_per_second": round(len(splits.train) * len(history) / seconds, 1),
        "data_wait_percent": round(100 * sum(r["data_wait_seconds"] for r in history) / seconds, 1),
    }
