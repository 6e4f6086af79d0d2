"""How pixels became features. Stores and runs both carry one."""

import msgspec

from vqa.errors import VqaError

DTYPES = ("uint8", "float16", "float32")
PRECISIONS = ("auto", "fp32")
PREPROCESSING = "upright, RGB on white, whole image to a square, bilinear with antialiasing"

# What makes two sets of features mean the same thing. The weights' name may vary; their hash may not.
IDENTITY = ("backbone", "weights_sha256", "size", "grid", "channels", "mean", "std", "preprocessing")
STORAGE = ("dtype", "precision")


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    backbone: str
    weights: str
    weights_sha256: str
    size: int
    grid: int
    channels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    preprocessing: str = PREPROCESSING
    dtype: str = "uint8"
    precision: str = "auto"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.grid, self.grid, self.channels

    def require_same(self, other: Recipe, what: str, remedy: str, fields: tuple[str, ...] = IDENTITY) -> None:
        def shown(recipe: Recipe, field: str) -> str:
            if field == "weights_sha256":
                return f"{recipe.weights} (SHA-256 {recipe.weights_sha256[:12]})"
            return str(getattr(recipe, field))

        differences = [
            f"{field.removesuffix('_sha256')} {shown(self, field)}, not {shown(other, field)}"
            for field in fields
            if getattr(self, field) != getattr(other, field)
        ]
        if differences:
            raise VqaError(f"{what} {'; '.join(differences)}. {remedy}")
