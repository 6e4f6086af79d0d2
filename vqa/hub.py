"""Pretrained files: fetching them from the Hugging Face Hub, and telling them apart."""

import hashlib
from pathlib import Path

lazy from huggingface_hub import hf_hub_download, try_to_load_from_cache

from vqa.errors import VqaError


def hub_file(name: str, filename: str, remedy: str) -> Path:
    """A file of the model `name`. A cached copy is used without asking the network."""
    try:
        cached = try_to_load_from_cache(name, filename)
        if isinstance(cached, str):
            return Path(cached)
        return Path(hf_hub_download(name, filename))
    except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
        raise VqaError(
            f"Could not download {name} ({type(error).__name__}). Check the name, or fetch "
            f"https://huggingface.co/{name}/resolve/main/{filename} on another machine and {remedy}."
        ) from error


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
