"""Recognising question sets among files. Each module here reads one format."""

from collections.abc import Sequence
from pathlib import Path

from vqa.data.readers import cocoqa, daquar, easy_vqa, official, table, visual_genome
from vqa.data.readers.source import Source
from vqa.errors import VqaError, some

SUFFIXES = {".json", ".txt", *table.SUFFIXES}
_PUBLISHED = (official, cocoqa, daquar, visual_genome, easy_vqa)


def recognise(files: Sequence[Path]) -> list[Source]:
    """Every question set among `files`."""
    return [source for reader in (*_PUBLISHED, table) for source in reader.recognise(files)]


def recognise_file(path: Path) -> list[Source]:
    """The set that `path` belongs to: a published one with its companion files, or else a table."""
    nearby = sorted(path.parent.iterdir())
    if path.parent.name in ("train", "test"):  # the other split lies next door
        nearby = sorted(path.parent.parent.glob("*/*"))
    found = [s for reader in _PUBLISHED for s in reader.recognise(nearby) if path in s.files]
    return found or official.recognise_by_content(path) or [table.source(path)]


def require_distinct(sources: Sequence[Source]) -> None:
    seen: dict[str, Source] = {}
    for source in sources:
        first = seen.setdefault(source.name, source)
        if first.files != source.files:
            raise VqaError(
                f"Two question sets would be called {source.name!r}: {some([first.files[0], source.files[0]])}. "
                "Rename one, or keep it elsewhere and add it with --questions PATH --name NAME."
            )
