"""`vqa download`: the official VQA archives, on request."""

import shutil
import time
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path, PureWindowsPath
from typing import TypedDict

import requests

from vqa.data.files import AnyPath, read_json, write_json
from vqa.data.locks import exclusive
from vqa.runtime.errors import VqaError, explained, listed, one_of, some
from vqa.runtime.progress import bar, say, warn

COCO = "http://images.cocodataset.org/zips"
VQA = "https://s3.amazonaws.com/cvmlp/vqa/mscoco/vqa"
PHOTOGRAPHS = {"train": "train2014", "val": "val2014", "test": "test2015"}
TIMEOUT = 60
TRIES, SECONDS_BETWEEN_TRIES = 3, 0.5  # for each stretch in which nothing arrives
_AS_STORED = {"Accept-Encoding": "identity"}


def archives(dataset: str, splits: Sequence[str], images: bool, mirror: str | None) -> list[str]:
    one_of(dataset, ("vqa1", "vqa2"), "The set to download")
    prefix, urls = "v2_" if dataset == "vqa2" else "", []
    for split in dict.fromkeys(listed(splits)):
        one_of(split, PHOTOGRAPHS, "--split")
        kinds = ["Questions"] if split == "test" else ["Questions", "Annotations"]
        urls += [f"{mirror or VQA}/{prefix}{kind}_{split.title()}_mscoco.zip" for kind in kinds]
        urls += [f"{mirror or COCO}/{PHOTOGRAPHS[split]}.zip"] if images else []
    return urls


def _size(url: str) -> int:
    response = requests.head(url, headers=_AS_STORED, timeout=TIMEOUT, allow_redirects=True)
    response.raise_for_status()
    return int(response.headers.get("Content-Length", 0))


def _length(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _fetch_rest(url: str, file: Path, size: int) -> None:
    """One request, for what `file` lacks. A `size` of 0 is unknown."""
    have = _length(file)
    headers = _AS_STORED | ({"Range": f"bytes={have}-"} if have else {})
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT) as response:
        if response.status_code == requests.codes.range_not_satisfiable:
            return  # the server has no more
        response.raise_for_status()
        start = have if response.status_code == requests.codes.partial_content else 0
        if size and start + int(response.headers.get("Content-Length", size - start)) != size:
            raise requests.ConnectionError(f"the server sent something other than {file.stem}")
        with (
            file.open("ab" if start else "wb") as stream,
            bar(file.stem, max(0, size - start) >> 10, "KiB") as advance,
        ):
            for block in response.iter_content(1 << 16):
                stream.write(block)
                advance(len(block) >> 10)
    # A connection that is cut can look like a finished one.
    if _length(file) < size if size else not zipfile.is_zipfile(file):
        raise requests.ConnectionError(f"{file.stem} was cut short after {_length(file):,} bytes")


def _fetch(url: str, file: Path, size: int) -> None:
    """Go on after each break, for as long as that brings the end nearer."""
    furthest, failures = _length(file), 0
    while not (size and _length(file) == size):
        try:
            return _fetch_rest(url, file, size)
        except requests.RequestException:
            failures = 0 if _length(file) > furthest else failures + 1
            furthest = max(furthest, _length(file))
            if failures == TRIES:
                raise
            time.sleep(SECONDS_BETWEEN_TRIES * failures)


def _is_in_place(marker: Path, folder: Path) -> bool:
    """Whether an archive was unpacked, and none of its files has since gone or shrunk."""
    try:
        sizes = read_json(marker)
    except VqaError, OSError:
        return False
    return bool(sizes) and all(_length(folder / name) >= size for name, size in sizes.items())


def _unpack(file: Path, folder: Path) -> dict[str, int]:
    """Returns the size of each file. One that the user has changed stays as it is."""
    changed = []
    try:
        with zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            for name in map(PureWindowsPath, archive.namelist()):  # which takes either kind of slash
                if name.anchor or ".." in name.parts:
                    raise zipfile.BadZipFile(f"{name.as_posix()} would land outside the folder")
            _require_room(folder, sum(m.file_size - _length(folder / m.filename) for m in members))
            with bar(f"Unpacking {file.stem}", len(members), "files") as advance:
                for member in members:
                    target, content = folder / member.filename, archive.read(member)
                    present = target.read_bytes() if target.exists() else None
                    if not content.startswith(present or b""):
                        changed.append(member.filename)
                    elif present != content:  # absent, or cut short
                        target.parent.mkdir(parents=True, exist_ok=True)
                        target.write_bytes(content)
                    advance(1)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        file.unlink()
        raise VqaError(f"{file.stem} is damaged: {error}. It was deleted; run the command again.") from error
    if changed:
        warn(
            f"Kept your own {some(changed)}. To have those of {file.stem}, move them away and run this again."
        )
    return {member.filename: _length(folder / member.filename) for member in members}


def _require_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise VqaError(
            f"This needs {needed / 1e9:.1f} GB in {folder}, and {free / 1e9:.1f} GB are free. Make room."
        )


class Downloaded(TypedDict):
    folder: str
    downloaded: list[str]
    bytes: int


@explained
def download(
    dataset: str,
    folder: AnyPath,
    splits: Sequence[str] = tuple(PHOTOGRAPHS),
    *,
    images: bool = True,
    mirror: str | None = None,
    confirm: Callable[[], object] | None = None,
) -> Downloaded:
    """Fetch and unpack into `folder`, resuming what was broken off. `confirm` runs once the size is shown."""
    urls = {
        url.rpartition("/")[2]: url
        for url in archives(dataset, splits, images, mirror and mirror.rstrip("/"))
    }
    path = Path(folder).absolute()
    work = path / ".downloads"
    work.mkdir(parents=True, exist_ok=True)
    with exclusive(work / "lock", path):
        try:
            sizes = {
                name: _size(url)
                for name, url in urls.items()
                if not _is_in_place(work / f"{name}.done", path)
            }
            for name, size in sizes.items():
                say(f"{size / 1e6:>10,.1f} MB  {urls[name]}")
            say(f"{sum(sizes.values()) / 1e6:>10,.1f} MB  to download")
            have = sum(file.stat().st_size for file in work.glob("*.part"))
            _require_room(path, sum(sizes.values()) + max(sizes.values(), default=0) - have)
            if confirm and sizes:
                confirm()
            for name, size in sizes.items():
                _fetch(urls[name], work / f"{name}.part", size)
                write_json(work / f"{name}.done", _unpack(work / f"{name}.part", path))
                (work / f"{name}.part").unlink()
        except requests.RequestException as error:
            raise VqaError(
                f"The download failed: {error}\nRun the command again to resume, pass --mirror URL, "
                f"or fetch these yourself and unzip them into {path}:\n  " + "\n  ".join(urls.values())
            ) from error
    return {"folder": str(path), "downloaded": list(sizes), "bytes": sum(sizes.values())}
