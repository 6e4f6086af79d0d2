"""`vqa report`: one self-contained page that compares runs."""

import math
import os
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import torch

from vqa.app import overlay, pages
from vqa.app.charts import learning_curves
from vqa.data import metric
from vqa.data.caveats import caveats
from vqa.data.files import AnyPath, require_replaceable, write_text
from vqa.errors import VqaError, explained
from vqa.pipeline.decode import decode, open_image_file
from vqa.progress import warn
from vqa.sharing import computing
from vqa.trainer.evaluate import Examination, Runs, open_runs
from vqa.trainer.ranking import Answer
from vqa.trainer.run import Run, best_epoch
from vqa.trainer.scoring import Marker, first

EXAMPLES, CONFUSIONS, THUMBNAIL = 6, 10, 320


def interval(scores: list[float]) -> dict[str, Any]:
    """The mean in percent, with Wilson's 95% interval."""
    count, mean, z = len(scores), sum(scores) / len(scores), 1.96
    centre = (mean + z * z / (2 * count)) / (1 + z * z / count)
    half = (
        z * math.sqrt(max(0, mean * (1 - mean)) / count + z * z / (4 * count * count)) / (1 + z * z / count)
    )
    return {
        "count": count,
        "mean": 100 * mean,
        "low": max(0, 100 * (centre - half)),
        "high": 100 * (centre + half),
    }


def _differing_settings(runs: list[Run]) -> list[dict[str, Any]]:
    settings = [
        {"dataset": r.description.dataset, **msgspec.structs.asdict(r.config)}
        | {key: getattr(r.recipe, key) for key in ("backbone", "weights", "size", "grid", "dtype")}
        for r in runs
    ]
    keys = [key for key in settings[0] if any(other[key] != settings[0][key] for other in settings)]
    return [{k: ", ".join(s[k]) if isinstance(s[k], tuple) else s[k] for k in keys} for s in settings]


def _samples(table: pa.Table, answered: list[list[Answer]], rows: np.ndarray) -> list[dict[str, Any]]:
    return [
        {
            "image": row["image"],
            "question": row["question"],
            **(answered[index][0] if answered[index] else Answer("", 0))._asdict(),
            "reference": metric.commonest(row["answers"]),
        }
        for index, row in zip(rows, table.take(rows).to_pylist(), strict=True)
    ]


@torch.no_grad()
def _illustrate(examination: Examination, table: pa.Table) -> list[list[str]]:
    """For each question, its picture and then the mean of its glimpses, as far as there are any."""
    run, store = examination.runs[0], examination.stores[0]
    network, examples = examination.members(table)[0]
    attention = network(examples.batch(np.arange(len(table))).inputs)[1]
    drawn: list[list[str]] = []
    for index, image in enumerate(store.find(table["image"].to_pylist())):
        try:
            with open_image_file(Path(image.path)) as file:
                picture = decode(file, run.recipe.checked).picture
        except OSError, VqaError:
            drawn.append([])  # the image folder may be gone
            continue
        picture.thumbnail((THUMBNAIL, THUMBNAIL))
        views = [np.ones((1, 1))]
        if attention is not None:
            views.append(overlay.on_cells(attention[index].cpu().numpy(), run.recipe.grid).mean(0))
        drawn.append([overlay.data_url(overlay.panel(picture, view)) for view in views])
    return drawn


def _examine(examination: Examination, split: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """A run's scores, and the details that only the page shows."""
    table = examination.answered_questions(split)
    qualified = examination.caveats(table, split)
    answered = examination.answer(table)
    marker = Marker(table)
    scores = marker.scores(answered)
    shuffled = np.random.default_rng(0).permutation(len(table))
    correct = np.array(scores)[shuffled] >= 0.5
    wrong = shuffled[~correct]
    shown = np.concatenate([shuffled[correct][:EXAMPLES], wrong[:EXAMPLES]])
    gallery = [
        sample | {"pictures": pictures, "right": scores[row] >= 0.5}
        for row, sample, pictures in zip(
            shown, _samples(table, answered, shown), _illustrate(examination, table.take(shown)), strict=True
        )
    ]
    references = map(metric.commonest, table["answers"].take(wrong).to_pylist())
    confusions = Counter(zip(references, (first(answered[row]) for row in wrong), strict=True))
    types = {
        kind: {name: interval(part) for name, part in metric.group(scores, table[kind].to_pylist()).items()}
        for kind in ("answer_type", "question_type")
    }
    if types["question_type"] == types["answer_type"]:
        types["question_type"] = {}
    summary = {
        "questions": len(table),
        "accuracy": metric.percent(scores),
        "top5": marker.top5(answered),
        **qualified,
        "samples": _samples(table, answered, shuffled[:EXAMPLES]),
    }
    return summary, {
        "overall": interval(scores),
        "caveats": list(caveats(summary)),
        "types": types,
        "confusions": confusions.most_common(CONFUSIONS),
        "gallery": gallery,
    }


@explained
@computing()
def report(
    runs: Runs,
    out: AnyPath = "report.html",
    *,
    split: str = "val",
    features: AnyPath | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Write the page. A run whose store is gone shows its curves and validation scores alone."""
    opened, path = list({run.path: run for run in open_runs(runs)}.values()), Path(out)
    require_replaceable(path, pages.is_ours, "a vqa report")
    common = os.path.commonpath([run.path.parent for run in opened])
    rows: list[dict[str, Any]] = []
    details: list[dict[str, Any]] = []
    detail: dict[str, Any]
    for run, settings in zip(opened, _differing_settings(opened), strict=True):
        if not run.history:
            raise VqaError(
                f"{run.path} has no finished epoch yet. Wait for one, or continue it with --resume."
            )
        best = best_epoch(run.history)
        row = {
            "run": os.path.relpath(run.path, common),
            "settings": settings,
            "best_epoch": best["epoch"],
            "epochs": len(run.history),
        }
        if features is None and run.last_store is None:
            warn(
                f"The store of {row['run']} is gone, so it shows only its curves. Pass --features STORE for more."
            )
            summary, detail = (
                {"split": "val", **{key: best[key] for key in ("questions", "accuracy", "top5")}},
                {},
            )
        else:
            summary, detail = _examine(Examination(run.path, features, None, device), split)
        rows.append(row | {"split": split} | summary)
        details.append(detail)
    curves = learning_curves({row["run"]: run.history for row, run in zip(rows, opened, strict=True)})
    write_text(
        path,
        pages.render("report.html", runs=[r | d for r, d in zip(rows, details, strict=True)], curves=curves),
    )
    return {"report": str(path), "runs": rows}
