"""`vqa train`: from a store and a config to a run folder."""

import os
import threading
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from vqa.data.files import AnyPath, write_table
from vqa.data.images import PENDING
from vqa.data.metric import OFFICIAL, SPELLING, TEXT
from vqa.data.store import Store
from vqa.errors import VqaError, explained, optional
from vqa.progress import say, warn
from vqa.sharing import computing
from vqa.trainer import exposure, folders, pretrained, sentences, splits, text
from vqa.trainer.batches import Examples
from vqa.trainer.config import Config, Settings, load_config
from vqa.trainer.grids import Grids
from vqa.trainer.loop import Trainer
from vqa.trainer.model.network import Network
from vqa.trainer.run import (
    BEST,
    DESCRIPTION,
    LAST,
    RESUME,
    STARTING,
    TRAINED_ON,
    Description,
    Run,
    Vocabulary,
    best_epoch,
)
from vqa.trainer.team import Team, assemble

_one_at_a_time = threading.Lock()  # runs in one process would share its random generator


@explained
def train(
    features: AnyPath | Store | None = None,
    dataset: str | None = None,
    config: Config | AnyPath | None = None,
    set: Settings = (),
    *,
    epochs: int | None = None,
    seed: int | None = None,
    out: AnyPath | None = None,
    resume: bool = False,
    device: str = "auto",
    tensorboard: bool = False,
    resumable: bool = True,
) -> dict[str, Any]:
    """Train one model. With `resume`, whatever is left out comes from the run at `out`, or the latest run.

    Without `resumable`, a finished run keeps only its best weights.
    """
    logger = optional("torch.utils.tensorboard", "tensorboard") if tensorboard else None
    with _one_at_a_time, computing(), assemble(device) as team:
        path = Path(out).absolute() if out else folders.latest() if resume else None
        old = Run.open(path) if path and resume and (path / DESCRIPTION).exists() else None
        settings = load_config(config or (old.config if old else None), set, epochs=epochs, seed=seed)
        if old and config:
            settings = load_config(settings, epochs=settings.epochs or old.config.epochs)
        if old:
            store = old.store(features)
        else:
            store = features if isinstance(features, Store) else Store(features or "feats.zarr")
        if store.states[PENDING]:
            warn(f"{store.path} is incomplete: {store.states[PENDING]:,} images are not extracted yet.")
        dataset = store.choose(dataset or (old.dataset_in(store) if old else None))
        if not store.recipe.checked:
            warn(
                f"An earlier release made {store.path}. Run `vqa extract --images DIR` on it to have it checked."
            )
        chosen = splits.choose(store, dataset, settings, old.description.held_out if old else None)
        grids, val_grids = Grids(store, chosen.train, team.device), Grids(store, chosen.val, team.device)
        run, examples, start = _prepare(store, dataset, settings, chosen, grids, old)
        if old:
            _require_same(old, run)
            old.require_same_pictures(store, chosen.train)
            if old.metric is SPELLING and chosen.metric is TEXT:  # so that its epochs can be compared
                warn(
                    f"{old.path} goes on validating by the metric that it began with. `vqa eval` has today's."
                )
                chosen = replace(chosen, val=chosen.val.replace_schema_metadata({"metric": OFFICIAL.name}))
            if _is_over(old, run):
                return _summary(old, store, dataset, chosen)

        on_gpu = team.device.type == "cuda"
        run.path = path or team.gather(folders.new(dataset) if team.leads else Path())[0]
        with (
            folders.claimed(run.path, fresh=old is None) if team.leads else nullcontext(),
            torch.random.fork_rng([team.device] if on_gpu else []),
        ):
            run.description.store_from_run = os.path.relpath(store.path, run.path)
            torch.default_generator.manual_seed(run.config.seed)
            network = _initial(run, start).to(team.device)
            trainer = Trainer(run, network, examples, team)
            if trainer.progress.step > trainer.epochs * trainer.steps_per_epoch:
                raise VqaError(
                    f"{run.path} is already past {trainer.epochs} epochs. --epochs counts them all."
                )
            if team.leads:
                write_table(run.path / TRAINED_ON, exposure.describe(store, chosen.train))
                run.save()
            if on_gpu and not settings.question_only:
                grids.keep_on_device(torch.bfloat16 if trainer.backpropagate.half else None)
                val_grids.keep_on_device()
            val = Examples(val_grids, run.encode(chosen.val["question"].to_pylist()), settings.question_only)
            _announce(run, chosen, network, team)
            logs = logger.SummaryWriter(run.path / "tensorboard") if logger and team.leads else None
            with logs or nullcontext():
                for record in trainer.fit(val, chosen.val, resumable):
                    if logs:
                        for key in ("loss", "accuracy", "top5"):
                            logs.add_scalar(key, record[key], record["epoch"])

        return _summary(run, store, dataset, chosen, trainer.progress.history)


def _has_weights(run: Run) -> bool:
    saved = any((run.path / name).exists() for name in (BEST, LAST))
    return (run.path / RESUME).exists() or (saved and not (run.path / STARTING).exists())


def _is_over(old: Run, new: Run) -> bool:
    """Whether a run that can no longer go on has all of its epochs. Its weights are never trained over."""
    if (old.path / RESUME).exists() or not _has_weights(old):
        return False
    if len(old.history) != new.config.epochs:
        raise VqaError(
            f"{old.path} has {len(old.history)} epochs, and cannot go to {new.config.epochs} without its {RESUME}. "
            "Put that back, or train into another --out."
        )
    say(f"{old.path} is finished.")
    return True


def _summary(
    run: Run, store: Store, dataset: str, chosen: splits.Splits, history: list[dict[str, Any]] | None = None
) -> dict[str, Any]:
    history = history or run.history
    best, seconds = best_epoch(history), sum(record["seconds"] for record in history)
    shared = exposure.overlap(
        store, exposure.describe(store, chosen.train), exposure.describe(store, chosen.val)
    )
    return {
        "run": str(run.path),
        "dataset": dataset,
        "accuracy": best["accuracy"],
        "top5": best["top5"],
        "best_epoch": best["epoch"],
        "epochs": len(history),
        "questions": len(chosen.val),
        "overlap": shared.report(),
        "left_out_by_limit": splits.left_out(store, dataset, "val", run.config, chosen.held_out),
        "training_questions": len(chosen.train),
        "answer_coverage": run.description.answer_coverage,
        "questions_per_second": round(len(chosen.train) * len(history) / seconds, 1),
        "data_wait_percent": round(100 * sum(r["data_wait_seconds"] for r in history) / seconds, 1),
    }


def _prepare(
    store: Store, dataset: str, config: Config, chosen: splits.Splits, grids: Grids, old: Run | None
) -> tuple[Run, Examples, pretrained.Start | None]:
    """Build the vocabularies, and settle what the config left to the data and to pretrained files."""
    questions, references = chosen.train["question"].to_pylist(), chosen.train["answers"]
    tokens = text.Words([] if config.sentence_encoder else questions)
    words = tokens.vocabulary(config.min_word_count)
    metric = old.metric if old else chosen.metric
    answers = text.answer_vocabulary(references, chosen.from_main_set, config.answers, metric)
    targets = text.soft_targets(references, answers, metric)
    config, start, sha256, method = config.scaled_to(len(questions)), None, None, sentences.Method()
    if config.sentence_encoder:
        method = (
            old.description.sentence_encoder_method if old else sentences.own_method(config.sentence_encoder)
        )
        encoder = sentences.open_encoder(config.sentence_encoder, method)
        asked, sha256 = encoder.cached(questions), encoder.sha256
        config = msgspec.structs.replace(config, embedding_width=asked.shape[1])
    elif old and _has_weights(old) and (config.word_vectors or config.skip_thoughts):
        config = msgspec.structs.replace(
            config, embedding_width=old.config.embedding_width, gru_width=old.config.gru_width
        )
    elif start := pretrained.read(config, words):
        config = msgspec.structs.replace(config, **start.widths)
    description = Description(
        config=config,
        recipe=old.recipe if old else store.recipe,
        store=str(store.path),
        store_from_run="",
        dataset=dataset,
        metric=metric.name,
        fingerprint=chosen.fingerprint(store),
        training_questions=len(questions),
        answer_coverage=round(100 * float(np.mean(targets[0].lengths > 0)), 2),
        sentence_encoder_sha256=sha256,
        sentence_encoder_method=method,
        held_out=chosen.held_out,
    )
    run = Run(Path(), description, Vocabulary(words, answers))
    return (
        run,
        Examples(grids, asked if sha256 else tokens.ids(run.word_ids), config.question_only, targets),
        start,
    )


def _initial(run: Run, start: pretrained.Start | None) -> Network:
    network = run.untrained()
    if run.config.init == "he":
        network.he_initialise()
    if start:
        start.copy_into(network)
    return network


def _require_same(old: Run, new: Run) -> None:
    before, now = msgspec.structs.asdict(old.config), msgspec.structs.asdict(new.config)
    free = ("epochs", "checkpoint_seconds")
    if changed := [f"{k} {before[k]}, not {now[k]}" for k in before if before[k] != now[k] and k not in free]:
        raise VqaError(
            f"{old.path} was started with {'; '.join(changed)}. Leave that out, or use another --out."
        )
    if old.description.sentence_encoder_sha256 != new.description.sentence_encoder_sha256:
        raise VqaError(f"{old.config.sentence_encoder} has changed since {old.path} was started. Restore it.")
    if old.description.fingerprint != new.description.fingerprint:
        raise VqaError(
            f"The questions or images have changed since {old.path} was started. Use another --out."
        )


def _announce(run: Run, chosen: splits.Splits, network: Network, team: Team) -> None:
    kind = f"{len(chosen.held_out):,} held-out images" if chosen.held_out else "the val split"
    say(
        f"Training {sum(p.numel() for p in network.parameters()) / 1e6:.1f} M weights on {team.device}, into {run.path}\n"
        f"{len(chosen.train):,} questions of {run.description.dataset}; {len(chosen.val):,} to validate, from {kind}. "
        f"{len(run.vocabulary.answers):,} answers cover {run.description.answer_coverage:.1f}% of the training questions."
    )
