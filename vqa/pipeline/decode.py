"""From a file to the picture that a person sees."""

import io
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from vqa.errors import VqaError

MOST_PIXELS = 250_000_000
MOST_BYTES = 1 << 30
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")

Image.MAX_IMAGE_PIXELS = MOST_PIXELS  # Pillow's own limit is below a 200-megapixel phone's photographs
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


def read_image_file(path: Path) -> bytes:
    size = path.stat().st_size
    if size == 0:  # a pipe or a device too, which could block for ever
        raise VqaError("the file is empty")
    if size > MOST_BYTES:
        raise VqaError(f"the file is past the limit of {MOST_BYTES >> 20:,} MiB")
    return path.read_bytes()


def decode(data: bytes) -> Image.Image:
    try:
        return as_seen(Image.open(io.BytesIO(data), formats=_FORMATS))
    except VqaError:
        raise
    except UnidentifiedImageError as error:
        raise VqaError(f"it is none of {', '.join(_FORMATS)}") from error
    except Image.DecompressionBombError as error:
        raise _too_large() from error
    except Exception as error:  # Pillow's parsers raise many kinds on damaged files
        raise VqaError(str(error) or type(error).__name__) from error


def _too_large() -> VqaError:
    return VqaError(f"it is past the limit of {MOST_PIXELS:,} pixels; scale it down")


def as_seen(picture: Image.Image) -> Image.Image:
    """Upright, 8-bit RGB, with transparency laid over white."""
    if picture.width * picture.height > MOST_PIXELS:
        raise _too_large()
    picture.load()
    if picture.getexif().get(0x0112, 1) != 1:  # the orientation tag; without it, spare the copy
        picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I") or picture.mode == "F":
        levels = np.nan_to_num(np.asarray(picture, np.float32))
        white = 65535 if picture.mode != "F" else 1 if levels.max() <= 1 else 255
        picture = Image.fromarray(
            (levels * (255 / max(white, float(levels.max())))).round().clip(0).astype(np.uint8)
        )
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
