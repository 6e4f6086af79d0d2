"""What `--backbone` and `--weights` name: an architecture, and how its weights expect their pixels."""

import re
from argparse import Namespace
from dataclasses import dataclass
from functools import cache
from pathlib import Path

lazy import timm

from vqa.data.files import read_json
from vqa.errors import VqaError, some, suggest
from vqa.pipeline.architectures import RESNETS
from vqa.pipeline.weights import RANDOM
lazy from vqa.pipeline import checkpoint

Colour = tuple[float, ...]
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# These spare the import of timm, which takes seconds. A test holds them against its registry.
IMAGENET_TAGS = ("tv_in1k", "tv2_in1k", "a1_in1k")
RESNETS_WITH_OTHER_TAGS = ("resnet34",)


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


def _told_by(file: Path, architecture: str) -> Published | None:
    """A file may say what it is: in timm's config beside it, in its path, or in a training checkpoint."""
    config = read_json(beside) if (beside := file.with_name("config.json")).is_file() else None
    if isinstance(config, dict) and bare(str(config.get("architecture"))) == bare(architecture):
        saved = config.get("pretrained_cfg", {})
        if "mean" in saved and "std" in saved:
            known = _tags(architecture).get(saved.get("tag"))
            kind = known.architecture if known else config["architecture"]
            return Published(kind, None, tuple(saved["mean"]), tuple(saved["std"]))
    settings = checkpoint.read(file).get("args")
    if isinstance(settings, Namespace) and str(getattr(settings, "model", "")).startswith(architecture):
        usual = (
            _tagged(architecture, tag)
            if (tag := settings.model.partition(".")[2])
            else _default(architecture)
        )
        mean, std = (getattr(settings, key, None) or getattr(usual, key) for key in ("mean", "std"))
        return Published(architecture, None, (tuple(mean) * 3)[:3], (tuple(std) * 3)[:3])
    spelt = re.findall(rf"{bare(architecture)}\.(\w+)", bare(str(file)))
    return next((_tags(architecture)[tag] for tag in spelt if tag in _tags(architecture)), None)


def _default(architecture: str) -> Published:
    config = timm.models.get_pretrained_cfg(architecture) or timm.models.PretrainedCfg()
    return _tags(architecture).get(config.tag) or Published(architecture, None, config.mean, config.std)


def _untagged(architecture: str, weights: str, normalised: bool) -> Published:
    """For weights that timm does not list. They get what all of the architecture's tags agree on."""
    if architecture in RESNETS and (weights == RANDOM or architecture not in RESNETS_WITH_OTHER_TAGS):
        usual = Published(architecture, None, *IMAGENET)
        return (Path(weights).is_file() and _told_by(Path(weights), architecture)) or usual
    if weights == RANDOM:
        return _default(architecture)
    if Path(weights).is_file() and (told := _told_by(Path(weights), architecture)):
        return told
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
    if tag or (weights is None and architecture in RESNETS):
        found = _tagged(architecture, tag or IMAGENET_TAGS[0])
    else:
        found = listed or (
            _untagged(architecture, weights, normalised) if weights else _default(architecture)
        )
    if listed and (listed != found or bare(listed.architecture) != bare(architecture)):
        raise VqaError(f"--weights {weights} are not those of --backbone {backbone}. Leave one of them out.")
    if not (weights or found.weights):
        raise VqaError(f"timm publishes no weights for {architecture}. Give --weights a file, or `random`.")
    return Published(found.architecture, weights or found.weights, found.mean, found.std)
