"""`vqa ablate`: the paper's Tables 1 and 2, over several seeds."""

import os
import statistics
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import torch

from vqa import cluster
from vqa.app.charts import ablation_chart
from vqa.data import caveats
from vqa.data.files import AnyPath, read_json, write_csv, write_json
from vqa.data.locks import exclusive
from vqa.data.questions import metric_of
from vqa.data.recipe import Recipe
from vqa.data.store import Store
from vqa.errors import VqaError, at_least_one, explained
from vqa.progress import bar, say, silence
from vqa.sharing import callers_state_kept
from vqa.trainer import splits
from vqa.trainer.config import Config, Settings, load_config
from vqa.trainer.evaluate import evaluate
from vqa.trainer.train import train

STUDY, RESULT = "study.json", "result.json"
BYTES_PER_WORKER = 4e9
_one_at_a_time = threading.Lock()  # each run has all of its worker's cores


def variants() -> Iterator[tuple[str, dict[str, Any]]]:
    plain = {"fusion": "mlb", "attention": "none", "self_attention": False, "question_only": False}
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
            out=folder,
            resume=True,
            device=study.device,
            resumable=False,
        )
        scored = evaluate(folder, study.split, _store(study), wups=False, device=study.device)
    write_json(folder / RESULT, trained | scored | {"scored": study.scored})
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


def _row(name: str, changes: dict[str, Any], folders: list[Path]) -> dict[str, Any]:
    results = [read_json(folder / RESULT) for folder in folders]
    row = {"name": name, **changes, **({"fusion": "none"} if changes["question_only"] else {})}
    for key in ("accuracy", "top5"):
        values = [result[key] for result in results]
        row[key] = round(statistics.fmean(values), 2)
        row[f"{key}_std"] = round(statistics.stdev(values), 2) if len(values) > 1 else None
    return row | {"seeds": len(folders), "runs": list(map(str, folders))}


@explained
@callers_state_kept()
def ablate(
    features: AnyPath = "feats.zarr",
    dataset: str | None = None,
    config: AnyPath | None = None,
    set: Settings = (),
    *,
    epochs: int | None = None,
    seeds: int = 3,
    out: AnyPath = "ablation",
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Train and score 13 variants of one config. Run again, it does only what is missing."""
    at_least_one(seeds=seeds, workers=workers)
    base, store, path = load_config(config, set, epochs=epochs), Store(features), Path(out).absolute()
    dataset = store.choose(dataset)
    split = splits.final_split(store.questions(dataset))
    chosen = splits.choose(store, dataset, base)
    fingerprint = chosen.fingerprint(store)
    asked = splits.as_trained(store, dataset, split, base, chosen.held_out)
    scored = splits.fingerprint(store, asked, columns=("question", "answers", "choices", "group"))
    scored += f" {metric_of(asked).name} {splits.left_out(store, dataset, split, base, chosen.held_out)}"
    study = Study(
        store.path, dataset, split, fingerprint, scored, device if scheduler else device.partition(":")[0]
    )
    table = {
        name: changes
        for name, changes in variants()
        if not (changes["self_attention"] and base.sentence_encoder)
    }
    numbers = range(base.seed, base.seed + seeds)
    runs = {
        path / f"{name}-seed{n}": load_config(base, table[name], seed=n) for n in numbers for name in table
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
        write_csv(path / "ablation.csv", columns, ([row[column] for column in columns] for row in rows))
        ablation_chart(
            rows, f"{dataset} {split}: mean and standard deviation of {seeds} seeds", path / "ablation.png"
        )
    first = read_json(next(iter(runs)) / RESULT)
    return {
        "rows": rows,
        "dataset": dataset,
        "split": split,
        **{key: first[key] for key in ("questions", *caveats.KEYS)},
        "trained": len(calls),
        "csv": str(path / "ablation.csv"),
        "chart": str(path / "ablation.png"),
    }
