"""Bringing a store's question tables up to date with their files and with its pictures."""

import filecmp
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from vqa.data import layout
from vqa.data.files import holder, within
from vqa.data.images import REMOVED, Image
from vqa.data.linking import Ambiguous, Linker
from vqa.data.origin import Origin, moved, origin_of, read_set, stamps, with_origin
from vqa.data.readers import unread
from vqa.data.readers.source import Source
from vqa.pipeline.sets import Naming, Request, fingerprint
from vqa.runtime.errors import some
from vqa.runtime.progress import say, warn

MOST_NAMED = 20


@dataclass(frozen=True)
class Changes:
    written: dict[str, pa.Table]
    retired: dict[str, pa.Table]
    unread: dict[str, str]  # files that look like questions, and why they were not read


def _link_rows(table: pa.Table, linker: Linker, home: str, source: str, split: str | None = None) -> pa.Array:
    """What cannot be found keeps a name that no picture has."""
    distinct, coco_id = (
        table["image_as_typed"].combine_chunks().dictionary_encode(),
        table["coco_id"][0].as_py(),
    )
    texts = distinct.dictionary.to_pylist()
    if coco_id is not None and texts[0].endswith(f"{coco_id:012d}.jpg"):
        found = linker.coco(texts, home, source)
    else:
        found = linker.paths(texts, home, source, origin_of(table).images, split)
    names = [
        name or (f"{home}/{t}" if t in linker.names else t) for name, t in zip(found, texts, strict=True)
    ]
    return pa.array(names, pa.string()).take(distinct.indices)


def link(table: pa.Table, linker: Linker, name: str) -> pa.Table:
    """Fill `image` from `image_as_typed`."""
    files, folders = origin_of(table).files, table["folder"].combine_chunks()
    source, splits = str(files[0]) if files else name, pc.unique(table["split"]).to_pylist()
    needed = table.select(["image_as_typed", "coco_id"])

    def linked(by_split: bool) -> pa.Array:
        rows, names = [], []
        for (number, home), split in product(
            enumerate(folders.dictionary.to_pylist()), splits if by_split else [None]
        ):
            wanted = folders.indices.to_numpy() == number
            if len(
                these := np.flatnonzero(
                    wanted & pc.equal(table["split"], split).to_numpy() if split else wanted
                )
            ):
                rows.append(these)
                names.append(_link_rows(needed.take(these), linker, home, source, split))
        return pa.concat_arrays(names).take(np.argsort(np.concatenate(rows)))

    try:
        images = linked(by_split=False)
    except Ambiguous:
        if splits == ["train"]:  # which may only be the default
            raise
        images = linked(by_split=True)  # names restart in each split's folder
    return table.set_column(table.column_names.index("image"), "image", images)


def _report_missing(name: str, table: pa.Table, linker: Linker) -> None:
    if absent := [image for image in pc.unique(table["image"]).to_pylist() if image not in linker.names]:
        typed = table["image_as_typed"].filter(pc.is_in(table["image"], pa.array(absent)))
        namesakes = [linker.passed_over[t] for t in pc.unique(typed).to_pylist() if t in linker.passed_over]
        hint = f" If the namesakes {some(namesakes, 3)} are meant, write their paths." if namesakes else ""
        warn(f"{name} asks about {len(absent):,} images that were not found: {some(absent, 3)}.{hint}")


def _read(
    name: str, source: Source, old: Origin | None, naming: Naming, folders: set[str], store: Path
) -> pa.Table:
    request, given = naming.request, naming.is_given(source)
    shown = request.root.as_posix() if request.root else next(iter(folders)) if len(folders) == 1 else None
    origin = Origin(
        sources=stamps(source.files),
        content=fingerprint(source),
        usual_name=source.name,
        named=name == request.name or bool(old and old.named),
        asked=given or bool(old and old.asked),
        images=old.images if old and old.images and not (given and request.root) else shown,
        store_in=holder(store),
    )
    table = source.read()
    counts = (
        f"{count['counts']:,} {count['values']}" for count in pc.value_counts(table["split"]).to_pylist()
    )
    say(f"Read {len(table):,} questions as {name}: {', '.join(counts)}.")
    return with_origin(table, origin)


def changes(
    store: Path, request: Request, images: list[Image], moves: Mapping[str, str], relink: bool
) -> Changes:
    """`moves` has the new places of image folders. `relink` says that pictures came, went or changed."""

    def follow(folder: str) -> str:
        return next(
            (new + folder.removeprefix(old) for old, new in moves.items() if within(folder, old)), folder
        )

    live = [image for image in images if image.state != REMOVED]
    stored = {name: moved(read_set(file, store), follow) for name, file in layout.datasets(store).items()}
    origins = {name: origin_of(table) for name, table in stored.items()}
    naming = Naming(request, origins, cache(lambda home: any(within(i.path, home.as_posix()) for i in live)))
    sets, fresh, folders = naming.settle(), {}, {image.folder for image in live}
    for name, source in sets.items():
        old = origins.get(name)
        if source and (
            naming.is_given(source) or not old or not old.content or old.sources != stamps(source.files)
        ):
            fresh[name] = _read(name, source, old, naming, folders, store)
    tables = {name: fresh[name] if name in fresh else stored[name] for name in sets}
    linker = Linker(live, (file.as_posix() for t in tables.values() for file in origin_of(t).files))
    written = {}
    for name, table in tables.items():
        if relink or fresh or not linker.names.issuperset(pc.unique(table["image"]).to_pylist()):
            table = link(table, linker, name)
        if name in fresh or moves or table["image"] != stored[name]["image"]:
            written[name] = with_origin(table, replace(origin_of(table), store_in=holder(store)))
        _report_missing(name, table, linker)

    taken = {file for source in naming.sources for file in source.files}
    namesakes = {file.name: file for file in taken}
    others = (file for file in request.files if file not in taken)
    reasons = unread.explain(
        f for f in others if not (f.name in namesakes and filecmp.cmp(f, namesakes[f.name], shallow=False))
    )
    for file, reason in list(reasons.items())[:MOST_NAMED]:
        warn(f"{file} was not read. {reason}")
    if len(reasons) > MOST_NAMED:
        warn(f"{len(reasons) - MOST_NAMED:,} more such files were not read. --json lists them all.")
    # A DataFrame has no file to get its rows back from, so one that is replaced is kept too.
    replaced = [
        n
        for n in fresh
        if n in stored and not origins[n].files and origins[n].content != origin_of(fresh[n]).content
    ]
    return Changes(
        written, {n: table for n, table in stored.items() if n not in sets or n in replaced}, reasons
    )
