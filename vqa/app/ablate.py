"""`vqa ablate`: the paper's Tables 1 and 2, over several seeds."""

import os
import statistics
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypedDict

import msgspec
import torch

from vqa.app.charts import ablation_chart
from vqa.data import splits
from vqa.data.caveats import Caveats
from vqa.data.files import AnyPath, read_json, write_csv, write_json
from vqa.data.locks import exclusive
from vqa.data.questions import metric_of
from vqa.data.recipe import Recipe
from vqa.data.store import Store
from vqa.runtime import backends, cluster
from vqa.runtime.errors import VqaError, at_least_one, explained
from vqa.runtime.progress import bar, say, silence
from vqa.runtime.sharing import callers_state_kept
from vqa.trainer.config import Config
from vqa.trainer.evaluation.evaluate import evaluate
from vqa.trainer.fitting.plans import usual_model
from vqa.trainer.runs.models import ModelSource
from vqa.trainer.settings import Settings, load_config
from vqa.trainer.train import train

STUDY, RESULT = "study.json", "result.json"
BYTES_PER_WORKER = 4e9
_one_at_a_time = threading.Lock()  # each run has all of its worker's cores


class Variant(TypedDict):
    fusion: str
    attention: str
    self_attention: bool
    question_only: bool


class Row(Variant):
    name: str
    accuracy: float
    accuracy_std: float | None
    top5: float
    top5_std: float | None
    seeds: int
    runs: list[str]


class Ablation(Caveats):
    rows: list[Row]
    dataset: str
    split: str
    questions: int
    trained: int
    csv: str
    chart: str


def variants() -> Iterator[tuple[str, Variant]]:
    plain: Variant = {"fusion": "mlb", "attention": "none", "self_attention": False, "question_only": False}
    yield "question-only", plain | {"question_only": True}
    for fusion in ("mlb", "mutan"):
        yield f"{fusion}-none", plain | {"fusion": fusion}
        yield f"{fusion}-self-attention", plain | {"fusion": fusion, "self_attention": True}
        for attention in ("spatial", "channel", "mixed", "hybrid"):
            yield f"{fusion}-{attention}", plain | {"fusion": fusion, "attention": attention}


@dataclass(frozen=True)
class Study:
    store: Path
    dataset: str
    split: str
    fingerprint: str
    scored: str  # a fingerprint of the split that is scored
    device: str
    model: str
    weights: str | None


@lru_cache(1)
def _store(study: Study) -> Store:
    return Store(study.store)  # mapped and checked once for all of a worker's runs


def _train_and_score(study: Study, config: Config, folder: Path) -> Path:
    if not (folder.parent / STUDY).exists():
        raise cluster.unseen(folder.parent)
    with _one_at_a_time, silence():
        torch.set_num_threads(cluster.worker_threads())
        trained = train(
            _store(study),
            study.dataset,
            config,
            model=study.model,
            weights=study.weights,
            out=folder,
            resume=True,
            device=study.device,
            resumable=False,
        )
        scored = evaluate(
            folder, study.split, _store(study), weights=study.weights, wups=False, device=study.device
        )
    write_json(folder / RESULT, {**trained, **scored, "scored": study.scored})
    return folder


def _identity(recipe: Recipe) -> Recipe:
    """A store keeps its features when it is brought to a later format, or its weights get another name."""
    return msgspec.structs.replace(recipe, preprocessing="", weights="")


def _is_done(folder: Path, study: Study) -> bool:
    """A run that was scored on other questions keeps its weights, and is scored again."""
    return (folder / RESULT).exists() and read_json(folder / RESULT).get("scored") == study.scored


def _require_same_study(path: Path, described: dict[str, Any]) -> None:
    if (path / STUDY).exists():
        before = read_json(path / STUDY)
        if not isinstance(before, dict) or not {"dataset", "data", "recipe"} <= before.keys():
            raise VqaError(f"{path} exists and is not an ablation. Choose another --out.")
        before["recipe"] = msgspec.json.decode(
            msgspec.json.encode(_identity(msgspec.convert(before["recipe"], Recipe)))
        )
        if changed := [key for key, value in before.items() if described.get(key) != value]:
            raise VqaError(f"{path} holds a study with another {', '.join(changed)}. Choose another --out.")
    elif path.is_file() or (path.exists() and any(not e.name.startswith(".") for e in path.iterdir())):
        raise VqaError(f"{path} exists and is not an ablation. Choose another --out.")


def _row(name: str, variant: Variant, folders: list[Path]) -> Row:
    results = [read_json(folder / RESULT) for folder in folders]

    def mean(key: str) -> float:
        return round(statistics.fmean(result[key] for result in results), 2)

    def spread(key: str) -> float | None:
        return round(statistics.stdev(result[key] for result in results), 2) if len(results) > 1 else None

    return {
        "name": name,
        **variant,
        "fusion": "none" if variant["question_only"] else variant["fusion"],
        "accuracy": mean("accuracy"),
        "accuracy_std": spread("accuracy"),
        "top5": mean("top5"),
        "top5_std": spread("top5"),
        "seeds": len(folders),
        "runs": list(map(str, folders)),
    }


@explained
@callers_state_kept()
def ablate(
    features: AnyPath = "feats.zarr",
    dataset: str | None = None,
    config: AnyPath | None = None,
    set: Settings = (),
    *,
    weights: AnyPath | None = None,
    epochs: int | None = None,
    seeds: int = 3,
    out: AnyPath = "ablation",
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
) -> Ablation:
    """Train and score 13 variants of one config. Run again, it does only what is missing."""
    at_least_one(seeds=seeds, workers=workers)
    model = usual_model(config, features)
    own = ModelSource(model).settings
    base, store, path = load_config(config, set, own, epochs=epochs), Store(features), Path(out).absolute()
    weights = str(Path(weights).absolute() if Path(weights).exists() else weights) if weights else None
    dataset = store.choose(dataset)
    split = splits.final_split(store.questions(dataset))
    chosen = splits.Splits(store, dataset, base)
    fingerprint, asked = chosen.fingerprint(), chosen.named(split)
    scored = splits.fingerprint(store, asked, columns=("question", "answers", "choices", "group"))
    scored += f" {metric_of(asked).name} {chosen.left_out(split)}"
    study = Study(
        store.path,
        dataset,
        split,
        fingerprint,
        scored,
        device if scheduler else backends.for_worker(device),
        model,
        weights,
    )
    table = {
        name: changes
        for name, changes in variants()
        if not (changes["self_attention"] and base.sentence_encoder)
    }
    numbers = range(base.seed, base.seed + seeds)
    runs = {
        path / f"{name}-seed{n}": load_config(base, table[name], own, seed=n)
        for n in numbers
        for name in table
    }

    described = {"dataset": dataset, "data": fingerprint, "split": split, "recipe": _identity(store.recipe)}
    described = msgspec.json.decode(msgspec.json.encode(described | msgspec.structs.asdict(base)))
    _require_same_study(path, described)  # before anything is put there
    path.mkdir(parents=True, exist_ok=True)
    with exclusive(path / ".lock", path):
        _require_same_study(path, described)
        write_json(path / STUDY, described)
        calls = [
            (study, settings, folder) for folder, settings in runs.items() if not _is_done(folder, study)
        ]
        say(f"{len(runs)} runs on {dataset}, scored on {split}; {len(calls)} to do.")
        if calls:
            with (
                cluster.connect(scheduler, device, workers, len(calls), 1, BYTES_PER_WORKER) as client,
                bar("Ablation", len(calls), "runs") as advance,
            ):
                for folder in cluster.run_tasks(client, _train_and_score, calls, slots=1):
                    say(f"{os.path.relpath(folder)}: {read_json(folder / RESULT)['accuracy']:.2f}")
                    advance(1)
        rows = [_row(name, table[name], [path / f"{name}-seed{n}" for n in numbers]) for name in table]
        columns = [column for column in rows[0] if column != "runs"]
        write_csv(path / "ablation.csv", columns, ([dict(row)[column] for column in columns] for row in rows))
        ablation_chart(
            rows, f"{dataset} {split}: mean and standard deviation of {seeds} seeds", path / "ablation.png"
        )
    first = read_json(next(iter(runs)) / RESULT)
    return {
        "rows": rows,
        "dataset": dataset,
        "split": split,
        "questions": first["questions"],
        "overlap": first["overlap"],
        "left_out_by_limit": first["left_out_by_limit"],
        "trained": len(calls),
        "csv": str(path / "ablation.csv"),
        "chart": str(path / "ablation.png"),
    }
