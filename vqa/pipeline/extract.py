"""`vqa extract`: images into a store, and question sets into its tables."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from vqa.data import layout, writer
from vqa.data.files import AnyPath
from vqa.data.images import DONE, FAILED, PENDING, REMOVED, Image
from vqa.data.recipe import Recipe
from vqa.data.store import Store
from vqa.errors import VqaError, at_least_one
from vqa.hardware import gpus
from vqa.pipeline import attach, plan, recipes
from vqa.pipeline.find import scan
from vqa.pipeline.weights import locate_for
from vqa.progress import bar, say

TASKS_PER_WORKER = 2  # one computes while the other decodes or writes
TASKS_PER_GPU = 4
BYTES_PER_WORKER = 1.5e9


def extract(
    images: AnyPath | None = None,
    out: AnyPath = "feats.zarr",
    *,
    questions: AnyPath | None = None,
    name: str | None = None,
    backbone: str | None = None,
    weights: AnyPath | None = None,
    size: int | None = None,
    grid: int | None = None,
    dtype: str | None = None,
    precision: str | None = None,
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
    limit: int | None = None,
) -> dict[str, Any]:
    """Bring the store `out` up to date with the folder `images`, doing only what is missing.

    Unreadable images raise nothing: they are recorded, and listed under `failed`.
    """
    start, path = time.monotonic(), Path(out).absolute()
    at_least_one(workers=workers, limit=limit)
    if images is None and (questions is None or not writer.exists(path)):
        raise VqaError("Pass --images DIR. (--questions alone adds a set to a store that exists, at --out.)")
    slots = TASKS_PER_GPU if gpus("cpu" if scheduler else device) else TASKS_PER_WORKER
    found, beside = scan(Path(images).resolve()) if images is not None else ([], [])
    if images is not None and not found:
        raise VqaError(f"There are no images under {images}. Check the path, and unpack any archives.")
    sources = attach.gather(beside, Path(questions) if questions is not None else None, name)

    with writer.locked(path):
        store = Store(path) if writer.exists(path) else None
        recipe = recipes.resolve(
            store.recipe if store else None,
            backbone=backbone,
            weights=None if weights is None else str(weights),
            size=size,
            grid=grid,
            dtype=dtype,
            precision=precision,
        )
        known = table = store.images if store else []
        if found:
            table = plan.reconcile(known, found, writer.damaged_chunks(store) if store else set(), limit)
        chunks = plan.pending_chunks(table) if found else {}
        to_do = sum(map(len, chunks.values()))
        reused = sum(image.state == DONE for image in table)
        writer.require_room(path, recipe, to_do)
        tables = attach.changed_tables(path, sources, table, renamed=table != known)
        if found and store and (path / layout.JOURNAL).exists():
            writer.save_images(path, recipe, known)  # so that the journal never meets a newer plan
        if found:
            writer.save_images(path, recipe, table)
        while tables:
            writer.save_questions(path, *tables.popitem())
        if chunks:
            say(f"Extracting {to_do:,} images with {recipe.backbone} ({recipe.weights}) at {recipe.size} px.")
            try:
                _run(path, recipe, chunks, device, workers, scheduler, slots)
            except VqaError:
                if store is None and not (path / layout.JOURNAL).exists():
                    (path / "zarr.json").unlink()  # nothing was made, so no recipe is binding yet
                raise
            writer.save_images(path, recipe, table)

    done = sum(image.state == DONE for image in table)
    failures = {image.name: image.failure for image in table if image.state == FAILED}
    return {
        "store": str(path),
        "images": done,
        "extracted": done - reused,
        "reused": reused,
        "removed": sum(image.state == REMOVED for image in table),
        "pending": sum(image.state == PENDING for image in table),
        "failed": list(failures),
        "failures": failures,
        "datasets": sorted(file.stem for file in (path / layout.QUESTIONS).glob("*.arrow")),
        "seconds": round(time.monotonic() - start, 2),
    }


def _run(
    path: Path,
    recipe: Recipe,
    chunks: dict[int, list[Image]],
    device: str,
    workers: int | None,
    scheduler: str | None,
    slots: int,
) -> None:
    from vqa import cluster
    from vqa.pipeline import task

    # A local worker sees only its own card, whatever that card's number is here.
    job = task.Job(path, recipe, locate_for(recipe), device if scheduler else device.partition(":")[0])
    calls = ((job, chunk, {image.row: image.path for image in todo}) for chunk, todo in chunks.items())
    with (
        cluster.connect(scheduler, device, workers, len(chunks), slots, BYTES_PER_WORKER) as client,
        bar("Extracting", sum(map(len, chunks.values())), "images") as advance,
    ):
        try:
            for host, outcomes in cluster.run_tasks(client, task.extract_chunk, calls, slots):
                by_row = {outcome.row: outcome for outcome in outcomes}
                settled = [
                    (image, by_row[image.row or 0]) for image in chunks[outcomes[0].row // layout.CHUNK_ROWS]
                ]
                for image, outcome in settled:
                    if outcome.failure == task.NOT_FOUND and Path(image.path).exists():
                        raise cluster.unseen(image.path, host)
                writer.record(path, outcomes)
                for image, outcome in settled:
                    image.settle(outcome)
                advance(len(settled))
        finally:
            if scheduler:
                with suppress(Exception):  # the scheduler may be what failed
                    client.run(task.release)
