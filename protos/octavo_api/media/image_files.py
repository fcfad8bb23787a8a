"""Image files, which the scheduler measures and the worker decodes. Both must see one size."""

import io
import warnings

import numpy as np
from PIL import ExifTags, Image

from octavo_api.errors import OctavoError

MAX_IMAGE_BYTES = 12 << 20
MAX_IMAGE_PIXELS = 1 << 25

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# Each scan of a JPEG is a pass over all its pixels, and may take a dozen bytes.
_JPEG_START, _JPEG_SCAN, _MAX_JPEG_SCANS = b"\xff\xd8", b"\xff\xda", 500
# By EXIF orientation, what sets an image upright. The last four swap its sides.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("error", category=Image.DecompressionBombWarning)


class ImageFile:
    """Making one reads only the header. Errors give its number in the request, from 1."""

    def __init__(self, data: bytes, number: int) -> None:
        self._number = number
        if len(data) > MAX_IMAGE_BYTES:
            raise self.refusal(f"has {len(data)} bytes, and the limit is {MAX_IMAGE_BYTES}")
        if data.startswith(_JPEG_START) and data.count(_JPEG_SCAN) > _MAX_JPEG_SCANS:
            raise self.refusal(f"has more than {_MAX_JPEG_SCANS} scans")
        try:
            self._image = Image.open(io.BytesIO(data), formats=_FORMATS)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise self.refusal(f"has more than {MAX_IMAGE_PIXELS} pixels") from None
        except Exception:  # Each format fails in its own way.
            raise self.refusal("is not a readable PNG, JPEG, WebP or GIF file") from None
        width, height = self._image.size
        if not 0 < width * height <= MAX_IMAGE_PIXELS:
            raise self.refusal(f"is {width} by {height}, and may have {MAX_IMAGE_PIXELS} pixels")
        self._orientation = _orientation(self._image)
        self.size = (height, width) if self._orientation > 4 else (width, height)

    def decode(self) -> Image.Image:
        """Its first frame: upright, in RGB, and on white where it is transparent."""
        image: Image.Image = self._image
        try:
            image.load()
            if image.mode.startswith("I"):
                # Pillow would clip 16 bits of grey, and not scale them.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            image = image.convert("RGB")
        except Exception as error:
            raise self.refusal(f"is damaged or cut short: {error}") from None
        return image.transpose(_TURNS[self._orientation]) if self._orientation > 1 else image

    def refusal(self, problem: str) -> OctavoError:
        return OctavoError.invalid("prompt.chat", f"image {self._number} {problem}")


def _orientation(image: Image.Image) -> int:
    try:
        # A PNG's own method would decode it, to look for tags after the pixels.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # Viewers show such a file as it is stored.
        return 1
    return value if isinstance(value, int) and value in _TURNS else 1
