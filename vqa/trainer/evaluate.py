"""`vqa eval` and `vqa submit`, for one run or an ensemble."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from vqa.data import wups as soft_sets
from vqa.data.files import AnyPath, is_path, map_table, require_replaceable, write_text
from vqa.data.metric import SETS, Metric, commonest
from vqa.data.questions import metric_of
from vqa.data.results import Result, read_results, require_valid
from vqa.data.store import Store
from vqa.errors import VqaError, explained
from vqa.hardware import pick_device
from vqa.progress import say, silence, warn
from vqa.sharing import computing
from vqa.trainer import exposure, splits
from vqa.trainer.batches import Examples
from vqa.trainer.grids import Grids
from vqa.trainer.model.network import Network
from vqa.trainer.ranking import Answer
from vqa.trainer.run import TRAINED_ON, Run
from vqa.trainer.scoring import Marker, answer_all, first
from vqa.trainer.team import Team

Runs = AnyPath | Sequence[AnyPath]
SIGNATURE = "\n\t\n"  # white space, which JSON allows, tells our results files from those of others


def open_runs(runs: Runs) -> list[Run]:
    paths = [runs] if is_path(runs) else list(runs)  # type: ignore[arg-type]
    if not paths:
        raise VqaError("Pass at least one run folder.")
    return [Run.open(path) for path in paths]  # type: ignore[arg-type]


def common_metric(runs: list[Run]) -> Metric:
    """The finest idea of the same answer among the runs', so that none has two of its own answers merged."""
    return min((run.metric for run in runs), key=lambda m: ["spelling", "text", "vqa", "set"].index(m.name))


class Examination:
    """Runs, each with its store, and the question set that they are asked."""

    def __init__(
        self, runs: Runs, features: AnyPath | Store | None, dataset: str | None, device: str
    ) -> None:
        self.runs, self.device = open_runs(runs), pick_device(device)
        self.stores = [run.store(features) for run in self.runs]
        own = sorted({name for run in self.runs if (name := run.dataset_in(self.stores[0]))})
        if dataset is None and len(own) > 1:
            raise VqaError(
                f"These runs trained on different sets. Pass --dataset {' or --dataset '.join(own)}."
            )
        self.dataset = self.stores[0].choose(dataset or next(iter(own), None))
        self.whole = self.stores[0].questions(self.dataset)

    def _held_out(self, run: Run) -> list[int]:
        """Held-out images stand in for a val split that was trained on, or that the run's own set lacks."""
        has_val = splits.has_answers(splits.of_splits(self.whole, "val"))
        own = run.dataset_in(self.stores[0]) in (self.dataset, None)
        return run.description.held_out if "val" in run.config.train_splits or (own and not has_val) else []

    def _trained_on(self, run: Run, store: Store) -> pa.Table | None:
        """A run of format 1 has only a fingerprint. That vouches for its rows while they are unchanged."""
        if run.description.format_version > 1:
            if not (run.path / TRAINED_ON).is_file():
                raise VqaError(f"{run.path / TRAINED_ON} is missing. Restore it from a copy, or train again.")
            return map_table(run.path / TRAINED_ON)
        for place in dict.fromkeys([store.path, run.last_store or store.path]):
            with suppress(VqaError), silence():
                home = store if place == store.path else Store(place)
                for name in [own] if (own := run.dataset_in(home)) else home.datasets:
                    with suppress(VqaError):
                        chosen = splits.choose(home, name, run.config, run.description.held_out)
                        if chosen.fingerprint(home) == run.description.fingerprint:
                            return exposure.describe(home, chosen.train)
        unsure = (
            f"The run {run.path.name} is from an earlier release, which did not record what it trained on"
        )
        if run.dataset_in(store) or store.path.resolve() == run.last_store:
            raise VqaError(
                f"{unsure}, and {run.description.dataset} has changed since. Restore those questions, or train again."
            )
        warn(f"{unsure}. Nothing shows whether that includes these questions.")
        return None

    def caveats(self, table: pa.Table, split: str) -> dict[str, Any]:
        """What must go with a score on `table`. Rows that a run trained on are refused, unless the set
        itself has them in both splits."""
        store, overlaps = self.stores[0], []
        scored = exposure.describe(store, table)
        for run, own_store in zip(self.runs, self.stores, strict=True) if split != "train" else ():
            if (trained := self._trained_on(run, own_store)) is None:
                continue
            shared = exposure.overlap(store, trained, scored)
            if shared.rows or table["group"].null_count < len(table):
                given = splits.beside(store, self.dataset, split, run.config, self._held_out(run))
                shared = exposure.overlap(store, trained, scored, exposure.describe(store, given))
            if shared.leaked:
                raise VqaError(
                    f"The run {run.path.name} trained on {shared.leaked:,} of the {len(table):,} {split} questions of "
                    f"{self.dataset}, so a score would mean nothing. Train again on this split, or score another."
                )
            overlaps.append(shared.report())
        run = self.runs[0]
        return {
            "overlap": {key: max(o[key] for o in overlaps) for key in overlaps[0]} if overlaps else None,
            "left_out_by_limit": splits.left_out(store, self.dataset, split, run.config, self._held_out(run)),
        }

    def questions(self, split: str) -> pa.Table:
        """A split as the runs knew it."""
        held_out = list(map(self._held_out, self.runs))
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
        return [run.trained(self.device) for run in self.runs]

    def members(self, table: pa.Table) -> list[tuple[Network, Examples]]:
        """Each run's network, and the table as that network takes it."""
        questions = table["question"].to_pylist()
        for run, store in zip(self.runs, self.stores, strict=True):
            run.require_same_pictures(store, table)
        return [
            (
                network,
                Examples(Grids(store, table, self.device), run.encode(questions), run.config.question_only),
            )
            for run, network, store in zip(self.runs, self._networks, self.stores, strict=True)
        ]

    def answer(self, table: pa.Table) -> list[list[Answer]]:
        return answer_all(self.members(table), table, common_metric(self.runs), Team(self.device))


@explained
@computing()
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
    caveats, similarity = examination.caveats(table, split), None
    if wups or (wups is None and metric_of(table) is SETS):
        try:
            similarity = soft_sets.wordnet_similarity()
        except VqaError as error:
            if wups:
                raise
            say(f"WUPS is left out. {error}")
    answered = examination.answer(table)
    summary = {"dataset": examination.dataset, "split": split, **Marker(table).summarise(answered), **caveats}
    if similarity:
        said, meant = list(map(first, answered)), list(map(commonest, table["answers"].to_pylist()))
        summary |= {f"wups_{t}": soft_sets.wups(said, meant, t, similarity) for t in (0.9, 0.0)}
    return summary


def _is_ours(path: Path) -> bool:
    with suppress(VqaError):
        return path.read_bytes().endswith(SIGNATURE.encode()) and bool(read_results(path))
    return False


@explained
@computing()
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
    require_replaceable(path, _is_ours, "a results file that vqa wrote")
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
    if split != "train" and splits.has_answers(table):
        try:
            examination.caveats(table, split)
        except VqaError as error:
            warn(f"A score of this file would mean little. {error}")
    ids = table["question_id"].to_pylist()
    results = list(map(Result, ids, map(first, examination.answer(table)), strict=True))
    require_valid(results, dict(zip(ids, table["choices"].to_pylist(), strict=True)), path)
    write_text(path, msgspec.json.encode(results).decode() + SIGNATURE)
    return {
        "out": str(path.absolute()),
        "dataset": examination.dataset,
        "split": split,
        "questions": len(results),
    }
