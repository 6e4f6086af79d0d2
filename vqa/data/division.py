"""The settings that say which questions train."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta


class Division(msgspec.Struct, frozen=True, kw_only=True):
    train_splits: Annotated[tuple[Literal["train", "val"], ...], Meta(min_length=1)] = ("train",)
    extra_datasets: tuple[str, ...] = ()
    holdout: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    skip_missing: bool = False
