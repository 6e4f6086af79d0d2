"""How pixels became features. Stores and runs both carry one."""

import zlib

import msgspec

from vqa.runtime.errors import VqaError

DTYPES = ("uint8", "float16", "float32")
PRECISIONS = ("auto", "fp32")
UNSTRETCHED = "upright, RGB on white, whole image to a square, bilinear with antialiasing"  # format 1
PREPROCESSING = f"{UNSTRETCHED}, deep levels stretched"

# What makes two sets of features mean the same thing. The weights' name may vary; their hash may not.
# Preprocessing differs only for some pictures, so it is compared picture by picture.
IDENTITY = (
    "backbone",
    "weights_sha256",
    "weights_at",
    "readout",
    "size",
    "grid",
    "channels",
    "mean",
    "std",
    "interpolation",
    "towers",
)
STORAGE = ("dtype", "precision")


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    backbone: str
    weights: str
    weights_sha256: str
    weights_at: str = ""  # the place inside a checkpoint
    readout: str = "features"  # which of a timm model's outputs is the grid
    size: int
    grid: int
    channels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    preprocessing: str = PREPROCESSING
    dtype: str = "uint8"
    precision: str = "auto"
    towers: str = ""  # open_clip's configuration, as JSON, if the backbone is paired with a text tower
    pooled: int = 0  # the width of the space that they share

    @property
    def interpolation(self) -> str:
        return "bicubic" if "bicubic" in self.preprocessing else "bilinear"

    @property
    def aligned(self) -> int:
        """The side of the aligned array, which has a vector for each window of 2 x 2 cells."""
        return (self.grid + 1) // 2

    @property
    def checked(self) -> bool:
        """False for format 1, which neither stretched levels nor made sure that every weight loaded."""
        return self.preprocessing != UNSTRETCHED

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.grid, self.grid, self.channels

    def require_same(self, other: Recipe, what: str, remedy: str, fields: tuple[str, ...] = IDENTITY) -> None:
        def shown(recipe: Recipe, field: str) -> str:
            if field == "weights_sha256":
                return f"{recipe.weights} (SHA-256 {recipe.weights_sha256[:12]})"
            if field == "towers":
                return (
                    f"of configuration {zlib.crc32(recipe.towers.encode()):08x}" if recipe.towers else "none"
                )
            return str(getattr(recipe, field) or "the usual")

        differences = [
            f"{field.removesuffix('_sha256')} {shown(self, field)}, not {shown(other, field)}"
            for field in fields
            if getattr(self, field) != getattr(other, field)
        ]
        if differences:
            raise VqaError(f"{what} {'; '.join(differences)}. {remedy}")
