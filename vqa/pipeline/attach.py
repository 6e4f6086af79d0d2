"""Which question tables an extraction writes."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from vqa.data import layout, readers
from vqa.data.files import map_table
from vqa.data.images import REMOVED, Image
from vqa.data.linking import Linker
from vqa.data.readers.source import Source
from vqa.errors import VqaError, some
from vqa.pipeline.find import scan
from vqa.progress import say, warn


def gather(beside_images: list[Path], questions: Path | None, name: str | None) -> list[Source]:
    """The sets among the image folder's files, and those at `--questions`."""
    given = []
    if questions:
        if not questions.exists():
            raise VqaError(f"--questions {questions} does not exist. Check the path.")
        path = questions.parent.resolve() / questions.name
        given = readers.recognise(scan(path.resolve())[1]) if path.is_dir() else readers.recognise_file(path)
        if not given:
            raise VqaError(f"{questions} holds no question set that vqa knows. Pass a table's own path.")
    if name is not None:
        if len(given) != 1:
            raise VqaError(f"--name needs --questions to give exactly one set, not {len(given)}.")
        if not re.fullmatch(r"\w[\w .-]{0,99}", name):
            raise VqaError(f"--name cannot be {name!r}. Use letters, digits, dots and dashes.")
        given = [replace(given[0], name=name)]
    sources = [s for s in readers.recognise(beside_images) if all(s.files != g.files for g in given)] + given
    readers.require_distinct(sources)
    return sources


def _require_no_loss(source: Source, old: pa.Table, new: pa.Table) -> None:
    """A set may be edited or moved. Another set that happens to share its name must not replace it."""
    before = [path for path, _, _ in json.loads(old.schema.metadata[b"sources"])]
    if {str(file) for file in source.files} & set(before):
        return
    kept = pc.mean(pc.is_in(old["question"], new["question"].combine_chunks())).as_py()
    if kept < 0.5 or not set(pc.unique(old["split"]).to_pylist()) <= set(pc.unique(new["split"]).to_pylist()):
        raise VqaError(
            f"The store has other questions called {source.name!r}, from {before[0]}. Add {source.files[0]} "
            f"with --name NAME, or first delete {layout.QUESTIONS / source.name}.arrow from the store."
        )


def changed_tables(
    store: Path, sources: list[Source], images: list[Image], renamed: bool
) -> dict[str, pa.Table]:
    """New and edited sets; and, if the images were added to or `renamed`, old sets whose links change."""
    linker = Linker(image for image in images if image.state != REMOVED)
    stored = {name: map_table(file) for name, file in layout.datasets(store).items()}
    changed = {}
    for source in sources:
        old = stored.get(source.name)
        if old is None or old.schema.metadata[b"sources"].decode() != source.signature:
            table = changed[source.name] = linker.link(source.read(), str(source.files[0]))
            if old is not None:
                _require_no_loss(source, old, table)
            say(f"Read {len(table):,} questions as {source.name}.")
    for name, old in stored.items():
        if renamed and name not in changed and linker.unknown(old):
            changed[name] = linker.link(old, name)
    for name, table in changed.items():
        if unknown := linker.unknown(table):
            warn(f"{name} asks about {len(unknown):,} images that were not found: {some(unknown, 3)}.")
    return changed
