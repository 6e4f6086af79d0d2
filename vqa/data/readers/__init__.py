"""Recognising question sets among files. Each module here reads one format."""

from collections.abc import Sequence
from pathlib import Path

from vqa.data.readers import cocoqa, daquar, easy_vqa, official, rows, table, unread, visual_genome
from vqa.data.readers.source import Source
from vqa.data.split_names import splits_in

SUFFIXES = {".json", ".txt", *rows.SUFFIXES, *unread.SUFFIXES}
_PUBLISHED = (official, cocoqa, daquar, visual_genome, easy_vqa)


def recognise(files: Sequence[Path], named: Sequence[Path] = ()) -> list[Source]:
    """Every question set among `files`. Those `named` by the user are tables, if they are nothing else."""
    found = [source for reader in _PUBLISHED for source in reader.recognise(files)]
    taken = {file for source in found for file in source.files}
    tables = [file for file in files if file not in taken and (file in named or table.is_table(file))]
    return found + list(table.sources(tables))


def recognise_file(path: Path) -> list[Source]:
    """The set that `path` belongs to, with its companion files."""
    nearby = list(path.parent.iterdir())
    if splits_in(path.parent.name) or path.parent.name.lower() in ("questions", "annotations"):
        nearby = list(path.parent.parent.glob("*/*"))  # the others lie next door
    nearby = sorted(
        file for file in nearby if file == path or (file.suffix.lower() in SUFFIXES and file.is_file())
    )
    readers = [r for r in _PUBLISHED if path.suffix.lower() in (".json", ".txt")]
    if found := [source for reader in readers for source in reader.recognise(nearby) if path in source.files]:
        return found
    tables = [
        file for file in nearby if file == path or (file.suffix == path.suffix and table.is_table(file))
    ]
    return [source for source in table.sources(tables) if path in source.files]
