"""From flags, and the store's own recipe, to the recipe of an extraction."""

import math
from pathlib import Path

import msgspec

from vqa.data.recipe import DTYPES, IDENTITY, PRECISIONS, STORAGE, Recipe
from vqa.errors import VqaError, at_least_one, one_of
from vqa.pipeline import weights as weights_files
from vqa.pipeline.architectures import RESNETS, STRIDE
lazy from vqa.pipeline import timm_models

SMALLEST, LARGEST = 32, 2048


def resolve(
    stored: Recipe | None,
    *,
    backbone: str | None,
    weights: str | None,
    size: int | None,
    grid: int | None,
    dtype: str | None,
    precision: str | None,
) -> Recipe:
    at_least_one(grid=grid)
    if size is not None and not SMALLEST <= size <= LARGEST:
        raise VqaError(f"--size must be from {SMALLEST} to {LARGEST}, not {size}.")
    one_of(dtype or DTYPES[0], DTYPES, "--dtype")
    one_of(precision or PRECISIONS[0], PRECISIONS, "--precision")
    if stored:
        flags = {"backbone": backbone, "size": size, "grid": grid, "dtype": dtype, "precision": precision}
        given = {flag: value for flag, value in flags.items() if value is not None}
        asked = msgspec.structs.replace(stored, **given, **(_identify(weights) if weights else {}))
        remedy = "Leave those flags out, or use another --out."
        stored.require_same(asked, "The store was made with", remedy, IDENTITY + STORAGE)
        return asked

    if backbone is None:
        named = weights and weights.startswith("timm/") and not Path(weights).exists()
        backbone = weights.removeprefix("timm/").partition(".")[0] if weights and named else "resnet152"
    size = size or 448
    if backbone in RESNETS:
        weights = weights or f"timm/{backbone}.tv_in1k"
        native, channels = math.ceil(size / STRIDE), RESNETS[backbone].channels
        mean: tuple[float, ...] = (0.485, 0.456, 0.406)
        std: tuple[float, ...] = (0.229, 0.224, 0.225)
    else:
        backbone, weights, mean, std = timm_models.published(backbone, weights)
        native, channels = timm_models.measure(backbone, size)
    if grid and grid > native:
        raise VqaError(
            f"--grid {grid} is finer than the {native} cells that {backbone} gives at {size} px. Raise --size."
        )
    return Recipe(
        backbone=backbone,
        **_identify(weights),
        size=size,
        grid=grid or native,
        channels=channels,
        mean=mean,
        std=std,
        dtype=dtype or DTYPES[0],
        precision=precision or PRECISIONS[0],
    )


def _identify(weights: str) -> dict[str, str]:
    file = weights_files.locate(weights)
    name = str(file) if file and Path(weights).is_file() else weights
    return {"weights": name, "weights_sha256": weights_files.identity(file)}
