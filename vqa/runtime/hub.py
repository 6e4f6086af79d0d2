"""Pretrained files: fetching them from the Hugging Face Hub, and telling them apart."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

lazy from huggingface_hub import hf_hub_download, try_to_load_from_cache

from vqa.runtime.errors import VqaError


def hub_file(name: str, filenames: Sequence[str], remedy: str, revision: str | None = None) -> Path:
    """The first of these files that the model `name` has. A cached copy is used without asking the network."""
    problem = None
    for filename in filenames:
        with suppress(ValueError):  # not a Hub name, which the download will say
            if isinstance(cached := try_to_load_from_cache(name, filename, revision=revision), str):
                return Path(cached)
    for filename in filenames:
        try:
            return Path(hf_hub_download(name, filename, revision=revision))
        except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
            problem = problem or error
    raise VqaError(
        f"Could not download {name} ({type(problem).__name__}). Check the name, or fetch "
        f"https://huggingface.co/{name}/resolve/{revision or 'main'}/{filenames[0]} on another machine and {remedy}."
    ) from problem


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
