"""What `--backbone` and `--weights` name: an architecture, and how its weights expect their pixels."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

lazy import timm

from vqa.data.files import read_json
from vqa.data.weights import RANDOM
from vqa.pipeline.architectures import RESNETS
from vqa.runtime.errors import VqaError, some, suggest
lazy from vqa.runtime import checkpoint

Colour = tuple[float, ...]
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# These spare the import of timm, which takes seconds. A test holds them against its registry.
IMAGENET_TAGS = ("tv_in1k", "tv2_in1k", "a1_in1k")
RESNETS_WITH_OTHER_TAGS = ("resnet34",)
_HARMLESS = re.compile(
    r".*(?:drop|img_size|num_classes|global_pool|init|momentum).*"
)  # to the grid of a trained model


@dataclass(frozen=True)
class Published:
    architecture: str
    weights: str | None
    mean: Colour
    std: Colour


def bare(name: str) -> str:
    """The same for a model with either activation."""
    return name.replace("_quickgelu", "")


@cache
def _registry() -> dict[str, Published]:
    """By NAME.TAG. Weights that were trained with QuickGELU are listed under both activations, and go with
    that one whichever is named."""
    names = set(timm.list_pretrained())
    native = {bare(name): name for name in names if "_quickgelu" in name}
    found = {}
    for name in names:
        config = timm.models.get_pretrained_cfg(name)
        architecture = native.get(name, name).partition(".")[0]
        found[name] = Published(architecture, config.hf_hub_id, tuple(config.mean), tuple(config.std))
    return dict(sorted(found.items()))


def _tags(architecture: str) -> dict[str, Published]:
    return {
        name.partition(".")[2]: entry
        for name, entry in _registry().items()
        if name.partition(".")[0] == architecture
    }


def _tagged(architecture: str, tag: str) -> Published:
    if architecture in RESNETS and tag in IMAGENET_TAGS:
        return Published(architecture, f"timm/{architecture}.{tag}", *IMAGENET)
    tags = _tags(architecture)
    fitting = [tag] if tag in tags else [known for known in tags if known.startswith(f"{tag}_")]
    if len(fitting) != 1:
        raise VqaError(
            f"{architecture} has no weights tagged {tag}. timm's tags for it are: {some(fitting or tags, 20) or 'none'}."
        )
    return tags[fitting[0]]


def _on_hub(weights: str) -> Published | None:
    architecture, _, tag = weights.removeprefix("timm/").partition(".")
    if weights.startswith("timm/") and architecture in RESNETS and tag in IMAGENET_TAGS:
        return _tagged(architecture, tag)
    return next((entry for entry in _registry().values() if entry.weights == weights), None)


def _recorded(file: Path, architecture: str) -> dict[str, Any]:
    """How a file says that it was trained: in timm's config beside it, or in a training checkpoint's `args`."""
    said: dict[str, Any] = {}
    with suppress(VqaError, OSError, TypeError, KeyError):  # the folder's config may be anyone's
        config = read_json(file.with_name("config.json"))
        if bare(config["architecture"]) == bare(architecture):
            said = {"model_kwargs": config.get("model_args"), **config["pretrained_cfg"]}
    settings = checkpoint.read(file).get("args")
    if isinstance(settings, Mapping) and str(settings.get("model")).partition(".")[0] == architecture:
        tag = settings["model"].partition(".")[2]
        said = {key: settings.get(key) for key in ("mean", "std", "model_kwargs")} | {"tag": tag}
    if changed := [key for key in said.get("model_kwargs") or {} if not _HARMLESS.fullmatch(key)]:
        raise VqaError(
            f"{file} is of a {architecture} with its own {some(changed)}, and vqa builds only timm's defaults. "
            "Use other weights."
        )
    return said


def _as_recorded(usual: Published, said: dict[str, Any]) -> Published:
    mean, std = ((tuple(said.get(key) or getattr(usual, key)) * 3)[:3] for key in ("mean", "std"))
    return replace(usual, mean=mean, std=std)


def _default(architecture: str) -> Published:
    config = timm.models.get_pretrained_cfg(architecture) or timm.models.PretrainedCfg()
    return _tags(architecture).get(config.tag) or Published(architecture, None, config.mean, config.std)


def _untagged(architecture: str, weights: str, said: dict[str, Any], normalised: bool) -> Published:
    """For weights that timm does not list: as their file or path says, or else as all of timm's tags agree."""
    if architecture in RESNETS and (weights == RANDOM or architecture not in RESNETS_WITH_OTHER_TAGS):
        return Published(architecture, None, *IMAGENET)
    for tag in [said.get("tag"), *re.findall(rf"{bare(architecture)}\.(\w+)", bare(weights))]:
        if tag in _tags(architecture):
            return _tags(architecture)[tag]
    if weights == RANDOM or said:
        return _default(architecture)
    readings: dict[object, str] = {}
    for tag, entry in _tags(architecture).items():
        pixels = None if normalised else (entry.mean, entry.std)
        activation = ", QuickGELU" if "quickgelu" in entry.architecture else ""
        readings.setdefault(
            (entry.architecture, pixels), f"{architecture}.{tag} (mean {entry.mean[0]:.3g}{activation})"
        )
    if len(readings) > 1:
        raise VqaError(
            f"{weights} does not say how it was trained, and {architecture}'s weights differ in that. Pass "
            f"--backbone with the tag that it comes from, such as {' or '.join(readings.values())}."
        )
    return _default(architecture)


def named(backbone: str | None, weights: str | None, normalised: bool = False) -> Published:
    """`normalised` says that the user gives the mean and deviation."""
    own = weights is not None and (weights == RANDOM or Path(weights).is_absolute() or Path(weights).exists())
    listed = _on_hub(weights) if weights and not own else None
    if backbone is None and listed:
        return listed
    if backbone is None and weights and not own and weights.startswith("timm/"):
        backbone = weights.partition(".")[0]
    architecture, _, tag = (backbone or "resnet152").removeprefix("timm/").partition(".")
    if architecture not in RESNETS and (":" in architecture or not timm.is_model(architecture)):
        hint = suggest(architecture, timm.list_models())
        raise VqaError(f"--backbone {architecture} is neither a ResNet nor a timm model.{hint}")
    said = _recorded(Path(weights), architecture) if weights and Path(weights).is_file() else {}
    if tag or (weights is None and architecture in RESNETS):
        found = _tagged(architecture, tag or IMAGENET_TAGS[0])
    else:
        found = listed or (
            _untagged(architecture, weights, said, normalised) if weights else _default(architecture)
        )
    if listed and (listed != found or bare(listed.architecture) != bare(architecture)):
        raise VqaError(f"--weights {weights} are not those of --backbone {backbone}. Leave one of them out.")
    if not (weights or found.weights):
        raise VqaError(f"timm publishes no weights for {architecture}. Give --weights a file, or `random`.")
    return _as_recorded(replace(found, weights=weights or found.weights), said)
