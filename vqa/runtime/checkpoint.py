"""Finding a network's weights inside a checkpoint, whatever wrapped them, without running any code in it."""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from vqa.runtime.errors import VqaError, some

State = dict[str, Tensor]
_AVERAGED = ("/state_dict_ema/", "/model_ema/")  # what timm itself loads, where a checkpoint has it
_MOST_LEVELS = 4


class Misfit(VqaError):
    """Weights that are not those of the network. The message lists some."""


class _Inert(dict[Any, Any]):
    """Stands in for whatever a pickle names, such as a trainer's settings, and only notes what it holds."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def extend(self, _: Any) -> None:
        pass

    append = extend


class _TensorsOnly(pickle.Unpickler):
    """Nothing that a pickle names is imported, and nothing called but what builds a tensor. torch's own
    `weights_only` refuses ordinary checkpoints: all from before version 1.6, and those with other objects."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in (
            "_rebuild_tensor",
            "_rebuild_tensor_v2",
            "_rebuild_parameter",
        ):
            build = super().find_class(module, name)
            return lambda *arguments: build(*arguments)  # a pickle can change what it is handed
        return type("Inert", (_Inert,), {})


_PICKLE = SimpleNamespace(
    __name__=__name__,
    Unpickler=_TensorsOnly,
    load=lambda file, **options: _TensorsOnly(file, **options).load(),
)


def read(file: Path) -> Mapping[Any, Any]:
    with file.open("rb") as stream:
        safetensors = stream.read(9)[8:] == b"{"
        stream.seek(0)
        try:
            if safetensors:
                return load_file(file)
            return dict(torch.load(stream, "cpu", _PICKLE, weights_only=False, encoding="latin1"))
        except Exception as error:  # each loader has its own family
            raise VqaError(
                f"{file} is not a file of plain weights ({type(error).__name__}). "
                "Give --weights a .safetensors file, or a PyTorch file that holds a state dict."
            ) from error


def _tensors(entries: Mapping[Any, Any], path: str = "/") -> Iterator[tuple[str, Tensor]]:
    for key, value in entries.items():
        if isinstance(value, Tensor):
            yield path + str(key).replace("_orig_mod.", ""), value  # torch.compile puts that at any level
        elif isinstance(value, Mapping) and path.count("/") < _MOST_LEVELS:
            yield from _tensors(value, f"{path}{key}/")


def select(checkpoint: Mapping[Any, Any], at: str) -> State:
    """The weights `at` a place such as `/state_dict/backbone.`. The usual place has no name."""
    if at:
        inside = ((key.removeprefix(at), value) for key, value in _tensors(checkpoint) if key.startswith(at))
        return {key: value for key, value in inside if "/" not in key}
    usual = checkpoint.get("state_dict", checkpoint)
    return (
        {str(key).removeprefix("module."): value for key, value in usual.items()}
        if isinstance(usual, Mapping)
        else {}
    )


def _places(checkpoint: Mapping[Any, Any], landmark: str) -> list[str]:
    """Where the weights may be: before each `landmark`, or else wherever there are tensors."""
    keys = [key for key, _ in _tensors(checkpoint)]
    before = [key.removesuffix(landmark) for key in keys if key.endswith((f"/{landmark}", f".{landmark}"))]
    # A ResNet's landmark recurs in its blocks.
    outermost = [
        at for at in before if not any(at.startswith(b) and at[len(b) :].startswith("layer") for b in before)
    ]
    places = outermost or list(dict.fromkeys(key[: key.rindex("/") + 1] for key in keys))[:8]
    return [at for at in places if at.startswith(_AVERAGED)] or ["", *places]


def find(file: Path, backbone: str, landmark: str, load: Callable[[State], Mapping[str, Tensor]]) -> str:
    """The place in `file` whose weights `load` takes. It returns them as loaded, or raises Misfit."""
    checkpoint, problem = read(file), None
    tried: list[dict[str, int]] = []
    fits: dict[str, Mapping[str, Tensor]] = {}
    for at in _places(checkpoint, landmark):
        state = select(checkpoint, at)
        if (which := {key: id(value) for key, value in state.items()}) in tried:
            continue
        tried.append(which)
        try:
            loaded = load(state)
        except Misfit as error:
            problem = error
            continue
        if not any(all(torch.equal(value, loaded[key]) for key, value in f.items()) for f in fits.values()):
            fits[at] = loaded
    if not fits:
        raise refusal(str(file), backbone, problem)
    if len(fits) > 1:
        raise VqaError(
            f"{file} holds several sets of {backbone} weights: {some([at or 'its state dict' for at in fits])}. "
            "Save the one that you mean in a file of its own."
        )
    return next(iter(fits))


def refusal(weights: str, backbone: str, problem: Misfit | None) -> VqaError:
    return VqaError(
        f"The weights in {weights} are not {backbone} weights: {problem}. Pass their --backbone or, for open_clip's, "
        "put their open_clip_config.json beside them. A timm model that was built with other arguments than its defaults cannot be loaded."
    )
