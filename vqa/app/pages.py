"""HTML templates. Everything put into one is escaped."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

_TEMPLATES = Environment(
    loader=PackageLoader("vqa.app"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def render(name: str, **values: Any) -> str:
    return _TEMPLATES.get_template(name).render(**values)


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return b'<meta name="generator" content="vqa">' in file.read(512)
