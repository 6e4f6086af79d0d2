"""Which model a run trains: a built-in one, or a user's class. A file runs only when the user names it."""

import inspect
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any, get_type_hints

import msgspec
from torch import nn

from vqa.runtime.errors import VqaError, suggest
from vqa.runtime.hub import sha256
from vqa.trainer.config import Config
from vqa.trainer.loader.batch import Sizes
from vqa.trainer.runs.calls import blamed
from vqa.trainer.settings import ModelSettings

BUILT_IN = ("hybrid", "saaa", "mcan")
AnyModel = str | Path | type[nn.Module]
Models = AnyModel | Sequence[AnyModel] | None


class ModelName(msgspec.Struct, frozen=True):
    """What a run records. It is only ever compared and printed."""

    name: str = "hybrid"
    built_in: bool = True
    file: str | None = None
    sha256: str | None = None
    takes_config: bool = True  # whether the hybrid model's settings apply

    def __str__(self) -> str:
        return f"{self.file}:{self.name}" if self.file else self.name


def _from_file(given: str) -> tuple[Any, Path]:
    text, _, name = given.rpartition(":") if not given.endswith(".py") else (given, "", "")
    if not (path := Path(text).expanduser().resolve()).is_file():
        problem = f"There is no file {text}." if text else suggest(given, BUILT_IN).strip()
        raise VqaError(
            f"--model {given}: give FILE.py:Class, or one of {', '.join(BUILT_IN)}. {problem}".strip()
        )
    loader = SourceFileLoader(f"{path.stem}_{abs(hash(path)):x}", str(path))
    module = sys.modules[loader.name] = module_from_spec(ModuleSpec(loader.name, loader))
    module.__file__ = str(path)
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import the files beside it
    try:
        with blamed(path.name):
            exec(loader.source_to_code(path.read_bytes(), path), vars(module))  # never a stale .pyc
    finally:
        sys.path.remove(str(path.parent))
    classes = {k: v for k, v in vars(module).items() if isinstance(v, type) and issubclass(v, nn.Module)}
    if name not in classes:
        raise VqaError(
            f"--model {given}: after the colon, name one of its nn.Module classes: {', '.join(classes) or 'it has none'}."
        )
    return classes[name], path


def _settings(kind: Any, name: str) -> ModelSettings:
    """The constructor's parameters. One without an annotation takes what its default suggests."""
    parameters, hints = list(inspect.signature(kind).parameters.values()), {}
    if not parameters or kind.__init__ is nn.Module.__init__:
        raise VqaError(f"{name} must take the sizes: write `def __init__(self, sizes, ...)`.")
    with suppress(NameError):
        hints = get_type_hints(kind.__init__, include_extras=True)
    named = {p.name: p.default for p in parameters[1:] if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    usual = {bool: bool, str: str, int: int | float, float: float, tuple: tuple[Any, ...], list: list[Any]}
    types = {
        key: hints.get(key, usual.get(type(value), Any)) for key, value in named.items() if key != "config"
    }
    return ModelSettings(name, types, named, getattr(kind, "defaults", {}), "config" in named)


class ModelSource:
    def __init__(self, given: AnyModel | None = None) -> None:
        given, file = given or "hybrid", None
        if isinstance(given, str) and (name := given.lower()) in BUILT_IN:
            given = getattr(import_module(f"vqa.trainer.model.{name}"), name.title())
        elif isinstance(given, str | Path):
            given, file = _from_file(str(given))
        if not (isinstance(given, type) and issubclass(given, nn.Module)):
            raise VqaError(
                f"model must be a name, FILE.py:Class or a class of nn.Module, not a {type(given).__name__}."
            )
        with suppress(TypeError, OSError):  # a class from a notebook has no file
            file = file or Path(inspect.getfile(given)).resolve(strict=True)
        built_in = given.__module__.startswith("vqa.trainer.model.")
        self._class, self.settings = (
            given,
            _settings(given, given.__name__.lower() if built_in else given.__name__),
        )
        path, digest = (str(file), sha256(file)) if file and not built_in else (None, None)
        self.name = ModelName(self.settings.name, built_in, path, digest, self.settings.takes_config)

    def build(self, sizes: Sizes, config: Config) -> nn.Module:
        arguments = self.settings.arguments(config)
        with blamed(self.name.name):
            return self._class(sizes, **arguments)
