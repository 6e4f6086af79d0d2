"""`vqa download`: the official VQA archives, on request."""

import shutil
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import requests

from vqa.data.files import AnyPath, exclusive
from vqa.errors import VqaError, one_of
from vqa.progress import bar, say

COCO = "http://images.cocodataset.org/zips"
VQA = "https://s3.amazonaws.com/cvmlp/vqa/mscoco/vqa"
PHOTOGRAPHS = {"train": "train2014", "val": "val2014", "test": "test2015"}
TIMEOUT = 60
_AS_STORED = {"Accept-Encoding": "identity"}


def archives(dataset: str, splits: Sequence[str], images: bool, mirror: str | None) -> list[str]:
    one_of(dataset, ("vqa1", "vqa2"), "The set to download")
    prefix, urls = "v2_" if dataset == "vqa2" else "", []
    for split in dict.fromkeys(splits):
        one_of(split, PHOTOGRAPHS, "--split")
        kinds = ["Questions"] if split == "test" else ["Questions", "Annotations"]
        urls += [f"{mirror or VQA}/{prefix}{kind}_{split.title()}_mscoco.zip" for kind in kinds]
        urls += [f"{mirror or COCO}/{PHOTOGRAPHS[split]}.zip"] if images else []
    return urls


def _size(url: str) -> int:
    response = requests.head(url, headers=_AS_STORED, timeout=TIMEOUT, allow_redirects=True)
    response.raise_for_status()
    return int(response.headers.get("Content-Length", 0))


def _fetch(url: str, file: Path, size: int) -> None:
    have = file.stat().st_size if file.exists() else 0
    if size and have == size:
        return
    headers = _AS_STORED | ({"Range": f"bytes={have}-"} if 0 < have < size else {})
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT) as response:
        response.raise_for_status()
        resumed = response.status_code == requests.codes.partial_content
        with (
            file.open("ab" if resumed else "wb") as stream,
            bar(file.stem, (size - have * resumed) >> 10, "KiB") as advance,
        ):
            for block in response.iter_content(1 << 16):
                stream.write(block)
                advance(len(block) >> 10)


def _unpack(file: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            for name in map(PureWindowsPath, archive.namelist()):  # which takes either kind of slash
                if name.anchor or ".." in name.parts:
                    raise zipfile.BadZipFile(f"{name.as_posix()} would land outside the folder")
            _require_room(folder, sum(member.file_size for member in members))
            with bar(f"Unpacking {file.stem}", len(members), "files") as advance:
                for member in members:
                    archive.extract(member, folder)
                    advance(1)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        file.unlink()
        raise VqaError(f"{file.stem} is damaged: {error}. It was deleted; run the command again.") from error


def _require_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise VqaError(
            f"This needs {needed / 1e9:.1f} GB in {folder}, and {free / 1e9:.1f} GB are free. Make room."
        )


def download(
    dataset: str,
    folder: AnyPath,
    splits: Sequence[str] = tuple(PHOTOGRAPHS),
    *,
    images: bool = True,
    mirror: str | None = None,
    confirm: Callable[[], object] | None = None,
) -> dict[str, Any]:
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
            sizes = {name: _size(url) for name, url in urls.items() if not (work / f"{name}.done").exists()}
            for name, size in sizes.items():
                say(f"{size / 1e6:>10,.1f} MB  {urls[name]}")
            say(f"{sum(sizes.values()) / 1e6:>10,.1f} MB  to download")
            have = sum(file.stat().st_size for file in work.glob("*.part"))
            _require_room(path, sum(sizes.values()) + max(sizes.values(), default=0) - have)
            if confirm and sizes:
                confirm()
            for name, size in sizes.items():
                _fetch(urls[name], work / f"{name}.part", size)
                _unpack(work / f"{name}.part", path)
                (work / f"{name}.done").touch()
                (work / f"{name}.part").unlink()
        except requests.RequestException as error:
            raise VqaError(
                f"The download failed: {error}\nRun the command again to resume, pass --mirror URL, "
                f"or fetch these yourself and unzip them into {path}:\n  " + "\n  ".join(urls.values())
            ) from error
    return {"folder": str(path), "downloaded": list(sizes), "bytes": sum(sizes.values())}
