"""Which question sets a store should hold, under which names."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from vqa.data import layout, readers
from vqa.data.files import is_path
from vqa.data.metric import TEXT
from vqa.data.origin import Origin, content
from vqa.data.readers.source import Source
from vqa.pipeline.find import scan
from vqa.runtime.errors import VqaError
from vqa.runtime.progress import say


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
    beside: list[Path]  # the files there that may hold questions
    files: list[Path]  # those, and such files under --questions
    given: list[Source]  # at --questions
    name: str | None

    @staticmethod
    def of(root: Path | None, beside: list[Path], questions: Any, name: str | None) -> Request:
        given, there = [], []
        if questions is not None and not is_path(questions):
            given = [readers.table.of_frame(questions)]
        elif questions is not None:
            if not Path(questions).exists():
                raise VqaError(f"--questions {questions} does not exist. Check the path.")
            path = Path(questions).parent.resolve() / Path(questions).name
            there = scan(path.resolve())[1] if path.is_dir() else []
            given = readers.recognise(there) if path.is_dir() else readers.recognise_file(path)
            if given and given[0].metric == TEXT.name and not there:
                given = (
                    []
                    if path.suffix.lower() == ".json"
                    else list(readers.table.sources([path]))
                    if name
                    else given
                )
            if not given:
                reasons = (
                    f"\n  {file}: {why}" for file, why in readers.unread.explain(there or [path]).items()
                )
                raise VqaError(f"{questions} holds no question set that vqa knows.{''.join(reasons)}")
        if name is not None:
            if len(given) != 1:
                raise VqaError(f"--name needs --questions to give exactly one set, not {len(given)}.")
            if not re.fullmatch(r"\w[\w .-]{0,99}", name):
                raise VqaError(f"--name cannot be {name!r}. Use letters, digits, dots and dashes.")
        return Request(root, beside, list(dict.fromkeys(beside + there)), given, name)


@dataclass(frozen=True)
class Naming:
    request: Request
    stored: dict[str, Origin]
    holds_images: Callable[[Path], bool]  # whether the store has pictures from under a folder

    @cached_property
    def sources(self) -> list[Source]:
        """Those of the request, and those that earlier commands found elsewhere."""
        given, shown = self.request.given, {*self.request.files}
        # A table that has a name of its own joins no other.
        apart = {
            o.files[0]
            for o in self.stored.values()
            if o.named and len(o.files) == 1 and o.files[0].suffix != ".json"
        }
        alone = [s for file in sorted(apart) if file.is_file() for s in readers.recognise([file], [file])]
        apart |= {
            file
            for source in given
            if self.request.name and source.metric == TEXT.name
            for file in source.files
        }
        found = alone + readers.recognise([file for file in self.request.beside if file not in apart])
        sources = given + [
            s
            for s in found
            if not any(s.files == g.files or (s not in alone and {*s.files} < {*g.files}) for g in given)
        ]
        remembered: dict[Path, list[Path]] = {}
        for origin in self.stored.values():
            files = [
                f for f in origin.files if f.is_file() and f not in apart and (origin.asked or f not in shown)
            ]
            if files and not self._copy_of(origin, sources):
                # What --questions brought, it would bring with the companions that it has now.
                kin = readers.recognise_file(files[0]) if origin.asked else []
                files += [file for source in kin for file in source.files if file not in apart]
                remembered.setdefault(files[0].parent, []).extend(files)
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
        sharing.sort(key=lambda source: source.files != origin.files)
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
                name = _free_name(
                    source, {*others, *(n for n, times in repeated.items() if times > 1)}, self.sources
                )
            sets[name] = source
        return sets

    def _taken(self, name: str, source: Source) -> VqaError:
        files = self.stored[name].files if name in self.stored else []
        return VqaError(
            f"The store has other questions called {name!r}{f', from {files[0]}' if files else ''}. Add "
            f"{source.files[0] if source.files else 'these'} with --name NAME, or first delete "
            f"{layout.QUESTIONS / name}.arrow from the store."
        )


def _free_name(source: Source, taken: set[str], sources: list[Source]) -> str:
    """Its usual name, after the nearest folder, or else the file type, that its namesakes do not have."""
    file = source.files[0]
    common = {
        part
        for s in sources
        if s is not source and s.files and s.name == source.name
        for part in s.files[0].parts
    }
    prefixes = [
        *(folder.name for folder in file.parents if folder.name and folder.name not in common),
        file.suffix[1:],
    ]
    names = chain([source.name], (f"{prefix}-{source.name}" for prefix in chain(prefixes, count(2))))
    name = next(name for name in names if name.casefold() not in taken)
    if name != source.name:
        say(f"Another set is called {source.name} too, so {file} goes by {name}.")
    return name
