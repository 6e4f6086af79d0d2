"""Which question sets a store should hold, under which names."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from vqa.data import layout, readers
from vqa.data.files import is_path
from vqa.data.origin import Origin, content
from vqa.data.readers.source import Source
from vqa.errors import VqaError
from vqa.pipeline.find import scan
from vqa.progress import say


def fingerprint(source: Source) -> str:
    return (
        content(source.files)
        if source.files
        else xxhash.xxh3_64_hexdigest(msgspec.json.encode(source.questions()))
    )


def _overlap(source: Source, files: list[Path]) -> int:
    return len({*source.files} & {*files})


@dataclass(frozen=True)
class Request:
    """What one command shows the store."""

    root: Path | None  # --images
    files: list[Path]  # all that may hold questions, there and under --questions
    found: list[Source]  # among the pictures
    given: list[Source]  # at --questions
    name: str | None

    @staticmethod
    def of(root: Path | None, beside: list[Path], questions: Any, name: str | None) -> Request:
        given, files = [], beside
        if questions is not None and not is_path(questions):
            given = [readers.table.of_frame(questions)]
        elif questions is not None:
            if not Path(questions).exists():
                raise VqaError(f"--questions {questions} does not exist. Check the path.")
            path = Path(questions).parent.resolve() / Path(questions).name
            there = scan(path.resolve())[1] if path.is_dir() else []
            given = readers.recognise(there) if path.is_dir() else readers.recognise_file(path)
            files = list(dict.fromkeys(beside + there))
            if not given or (
                path.suffix.lower() == ".json" and given[0].files == [path] and given[0].metric != "vqa"
            ):
                reasons = "".join(
                    f"\n  {f}: {why}" for f, why in readers.unread.explain(there or [path]).items()
                )
                raise VqaError(f"{questions} holds no question set that vqa knows.{reasons}")
        if name is not None:
            if len(given) != 1:
                raise VqaError(f"--name needs --questions to give exactly one set, not {len(given)}.")
            if not re.fullmatch(r"\w[\w .-]{0,99}", name):
                raise VqaError(f"--name cannot be {name!r}. Use letters, digits, dots and dashes.")
        found = [s for s in readers.recognise(beside) if not any({*s.files} <= {*g.files} for g in given)]
        return Request(root, files, found, given, name)


@dataclass(frozen=True)
class Naming:
    request: Request
    stored: dict[str, Origin]
    holds_images: Callable[[Path], bool]  # whether the store has pictures from under a folder

    @cached_property
    def sources(self) -> list[Source]:
        """Those of the request, and those that earlier commands found elsewhere."""
        sources, shown = self.request.given + self.request.found, {*self.request.files}
        remembered: dict[Path, list[Path]] = {}
        for origin in self.stored.values():
            if not self._copy_of(origin, sources):
                files = [
                    file for file in origin.files if file.is_file() and (origin.asked or file not in shown)
                ]
                remembered.setdefault(origin.files[0].parent if files else Path(), []).extend(files)
        for files in remembered.values():
            if any(all(file not in source.files for source in sources) for file in files):
                touched = [source for source in sources if _overlap(source, files)]
                together = sorted({*files, *(file for source in touched for file in source.files)})
                tables = [file for file in files if file.suffix != ".json"]
                sources = [s for s in sources if s not in touched] + readers.recognise(together, tables)
        return sources

    def _copy_of(self, origin: Origin, sources: list[Source]) -> Source | None:
        """The same questions at a new place, unless those at the old one still have pictures of their own."""
        if origin.files and self.holds_images(origin.files[0].parent):
            return None
        sizes = [size for _, size, _ in origin.sources]
        alike = [
            s for s in sources if [f.stat().st_size for f in s.files] == sizes and s.name == origin.usual_name
        ]
        return next(
            (s for s in alike if not _overlap(s, origin.files) and fingerprint(s) == origin.content), None
        )

    def _successor(self, origin: Origin) -> Source | None:
        sharing = [source for source in self.sources if _overlap(source, origin.files)]
        same = [source for source in sharing if source.name == origin.usual_name]
        fitting = same or (sharing if origin.named else [])
        return max(fitting, key=lambda s: _overlap(s, origin.files), default=None) or self._copy_of(
            origin, self.sources
        )

    def is_given(self, source: Source) -> bool:
        return any(source is g or (g.files and {*g.files} <= {*source.files}) for g in self.request.given)

    def _out_of_reach(self, origin: Origin) -> bool:
        """A DataFrame, or files whose whole folder is gone, as on another machine or an unmounted drive."""
        root = self.request.root
        return not any(file.parent.is_dir() or (root and file.is_relative_to(root)) for file in origin.files)

    def settle(self) -> dict[str, Source | None]:
        """Each set's source. None keeps a stored set as it is; one that is not listed has been deleted."""
        wanted, sets = self.request.name, dict[str, Source | None]()
        for name, origin in self.stored.items():
            source = self._successor(origin)
            if source and not (wanted and self.is_given(source) and not origin.named and name != wanted):
                sets[name] = source
            elif not source and self._out_of_reach(origin):
                sets[name] = None
        new = [s for s in self.sources if s not in sets.values() or (wanted and self.is_given(s))]
        repeated = Counter(source.name.casefold() for source in new if not (wanted and self.is_given(source)))
        for source in sorted(new, key=lambda source: not self.is_given(source)):
            name = wanted if wanted and self.is_given(source) else source.name
            others = {other.casefold(): other for other, held in sets.items() if held is not source}
            a_frame_again = (
                name == wanted and name in self.stored and not (source.files or self.stored[name].files)
            )
            if self.is_given(source) and name.casefold() in others and not a_frame_again:
                raise self._taken(others[name.casefold()], source)
            if not self.is_given(source) or (name != wanted and repeated[name.casefold()] > 1):
                name = _free_name(source, {*others, *(n for n, times in repeated.items() if times > 1)})
            sets[name] = source
        return sets

    def _taken(self, name: str, source: Source) -> VqaError:
        files = self.stored[name].files if name in self.stored else []
        return VqaError(
            f"The store has other questions called {name!r}{f', from {files[0]}' if files else ''}. Add "
            f"{source.files[0] if source.files else 'these'} with --name NAME, or first delete "
            f"{layout.QUESTIONS / name}.arrow from the store."
        )


def _free_name(source: Source, taken: set[str]) -> str:
    """Its usual name, with as many of its folders in front as make it stand alone."""
    file, name = source.files[0], source.name
    for prefix in [*(folder.name for folder in file.parents), *map(str, range(len(taken) + 1))]:
        if name.casefold() not in taken:
            break
        name = f"{prefix}-{name}"
    if name != source.name:
        say(f"Another set is called {source.name} too, so {file} goes by {name}.")
    return name
