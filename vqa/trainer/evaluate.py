"""`vqa eval` and `vqa submit`, for one run or an ensemble."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from vqa.data import wups as soft_sets
from vqa.data.files import AnyPath, write_text
from vqa.data.metric import commonest
from vqa.data.questions import metric_of
from vqa.data.results import Result, read_results, require_valid
from vqa.data.store import Store
from vqa.errors import VqaError
from vqa.hardware import keep_freed_memory, pick_device
from vqa.progress import say, warn
from vqa.trainer import splits
from vqa.trainer.batches import Examples
from vqa.trainer.grids import Grids
from vqa.trainer.model.network import Network
from vqa.trainer.ranking import Answer
from vqa.trainer.run import Run
from vqa.trainer.scoring import Marker, answer_all, first
from vqa.trainer.team import Team

Runs = AnyPath | Sequence[AnyPath]


def open_runs(runs: Runs) -> list[Run]:
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    if not paths:
        raise VqaError("Pass at least one run folder.")
    return [Run.open(path) for path in paths]


class Examination:
    """Runs, each with its store, and the question set that they are asked."""

    def __init__(
        self, runs: Runs, features: AnyPath | Store | None, dataset: str | None, device: str
    ) -> None:
        self.runs, self.device = open_runs(runs), pick_device(device)
        self.stores = [run.store(features) for run in self.runs]
        trained_on = self.runs[0].description.dataset
        self.dataset = self.stores[0].choose(
            dataset or (trained_on if trained_on in self.stores[0].datasets else None)
        )
        self.whole = self.stores[0].questions(self.dataset)

    def questions(self, split: str) -> pa.Table:
        """A split as the runs knew it."""
        held_out = [
            run.description.held_out
            if run.description.dataset == self.dataset or "val" in run.config.train_splits
            else []
            for run in self.runs
        ]
        if split == "val" and any(images != held_out[0] for images in held_out):
            raise VqaError(
                "These runs validated on different images, so some trained on them. Use --split test."
            )
        table = splits.as_trained(self.stores[0], self.dataset, split, self.runs[0].config, held_out[0])
        if not len(table):
            present = ", ".join(self.whole["split"].unique().to_pylist())
            raise VqaError(f"{self.dataset} has no {split} questions. Pass --split with one of: {present}.")
        return table

    def answered_questions(self, split: str) -> pa.Table:
        table = self.questions(split)
        if not splits.has_answers(table):
            raise VqaError(
                f"The {split} split has no answers to score against. Use: vqa submit --split {split}"
            )
        return table

    @cached_property
    def _networks(self) -> list[Network]:
        keep_freed_memory()
        return [run.trained(self.device) for run in self.runs]

    def members(self, table: pa.Table) -> list[tuple[Network, Examples]]:
        """Each run's network, and the table as that network takes it."""
        questions = table["question"].to_pylist()
        return [
            (
                network,
                Examples(Grids(store, table, self.device), run.encode(questions), run.config.question_only),
            )
            for run, network, store in zip(self.runs, self._networks, self.stores, strict=True)
        ]

    def answer(self, table: pa.Table) -> list[list[Answer]]:
        return answer_all(self.members(table), table, Team(self.device))


def evaluate(
    run: Runs,
    split: str | None = None,
    features: AnyPath | Store | None = None,
    *,
    dataset: str | None = None,
    wups: bool | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Score a run's best checkpoint, or several as an ensemble, on `split` (val by default).

    WUPS is added on request, and for DAQUAR whenever WordNet is installed.
    """
    examination, split = Examination(run, features, dataset, device), split or "val"
    table = examination.answered_questions(split)
    similarity = None
    if wups or (wups is None and metric_of(table) == "set"):
        try:
            similarity = soft_sets.wordnet_similarity()
        except VqaError as error:
            if wups:
                raise
            say(f"WUPS is left out. {error}")
    answered = examination.answer(table)
    summary = {"dataset": examination.dataset, "split": split, **Marker(table).summarise(answered)}
    if similarity:
        said, meant = list(map(first, answered)), list(map(commonest, table["answers"].to_pylist()))
        summary |= {f"wups_{t}": soft_sets.wups(said, meant, t, similarity) for t in (0.9, 0.0)}
    return summary


def submit(
    run: Runs,
    split: str,
    out: AnyPath,
    features: AnyPath | Store | None = None,
    *,
    dataset: str | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Write the evaluation server's results file for a split, and check it."""
    examination, path = Examination(run, features, dataset, device), Path(out)
    if path.exists():
        try:
            read_results(path)
        except VqaError:
            raise VqaError(f"{path} exists and is not a results file. Choose another --out.") from None
    if split == "test-dev" and examination.dataset == "vqa2":
        if not len(splits.of_splits(examination.whole, "test")):
            raise VqaError(
                "A VQA 2.0 test-dev upload must answer every test question. Put "
                "v2_OpenEnded_mscoco_test2015_questions.json beside the other files and run `vqa extract` again."
            )
        say("A VQA 2.0 test-dev upload must list every test question, so the file answers them all.")
        split = "test"
    table = splits.of_splits(examination.whole, split)
    if not len(table):
        table = examination.questions(split)
    if examination.stores[0].states["skipped"]:
        warn("The store was made with --limit, so the file lacks questions that a server would expect.")
    ids = table["question_id"].to_pylist()
    results = list(map(Result, ids, map(first, examination.answer(table)), strict=True))
    require_valid(results, dict(zip(ids, table["choices"].to_pylist(), strict=True)), path)
    write_text(path, msgspec.json.encode(results).decode())
    return {
        "out": str(path.absolute()),
        "dataset": examination.dataset,
        "split": split,
        "questions": len(results),
    }
