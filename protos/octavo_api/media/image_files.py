"""Reads image files. The scheduler measures them and the worker decodes them, at the same size."""

import io
import warnings

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from octavo_api.errors import OctavoError

MAX_IMAGE_BYTES = 12 << 20
MAX_IMAGE_PIXELS = 1 << 25
# Resizing builds a table of filter weights for each row and column, which takes time and memory
# in proportion to the sides, whatever the area.
MAX_IMAGE_SIDE = (1 << 16) - 1
MAX_ASPECT_RATIO = 200
# One image may take this much memory while it is decoded and resized.
MAX_DECODING_BYTES = 384 << 20
# Pillow stores an RGB pixel in four bytes.
BYTES_PER_PIXEL = 4

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# Each scan of a JPEG is a pass over all its pixels, and may take only a dozen bytes of the file.
_JPEG_START, _JPEG_SCAN, _MAX_JPEG_SCANS = b"\xff\xd8", b"\xff\xda", 500
# Pillow inflates each of these chunks of a PNG, from a kilobyte to as much as a megabyte.
_PNG_START, _PNG_INFLATED, _MAX_PNG_INFLATED = b"\x89PNG", (b"iCCP", b"zTXt", b"iTXt"), 64
_MAX_HEADER_READS = 50_000
_STRIP_PIXELS = 1 << 18
# These set an image upright, by its EXIF orientation. The last four swap its sides.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("error", category=Image.DecompressionBombWarning)
PngImagePlugin.MAX_TEXT_MEMORY = MAX_IMAGE_BYTES


class _LongHeaderError(Exception):
    pass


class _HeaderReader(io.BytesIO):
    """Limits the number of reads, because Pillow parses a header's many parts in Python."""

    num_reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self.num_reads += 1
        if self.num_reads > _MAX_HEADER_READS:
            raise _LongHeaderError
        return super().read(size)


class ImageFile:
    """An image whose header has been checked. Errors give its `number` in the request, from 1."""

    def __init__(self, data: bytes, number: int) -> None:
        self._data, self._number = data, number
        self._check_bytes()
        try:
            header = Image.open(_HeaderReader(data), formats=_FORMATS)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise self.refusal(f"has more than {MAX_IMAGE_PIXELS} pixels") from None
        except _LongHeaderError:
            raise self.refusal("has too many parts in its header") from None
        except Exception:  # Each format fails in its own way.
            raise self.refusal("is not a readable PNG, JPEG, WebP or GIF file") from None
        width, height = header.size
        self._check_size(width, height)
        self._orientation = _orientation(header)
        # This is the width and height once the image is upright.
        self.size = (height, width) if self._orientation > 4 else (width, height)
        # This is the most memory that `decode` takes.
        self.decoding_bytes = width * height * _decoding_bytes_per_pixel(header)

    def decode(self) -> Image.Image:
        """Returns the first frame, upright, in RGB, and on white where it is transparent."""
        try:
            image = _to_rgb(Image.open(io.BytesIO(self._data), formats=_FORMATS))
        except Exception as error:
            raise self.refusal(f"is damaged or cut short: {error}") from None
        return image.transpose(_TRANSPOSES[self._orientation]) if self._orientation > 1 else image

    def refusal(self, problem: str) -> OctavoError:
        return OctavoError.invalid("prompt.chat", f"image {self._number} {problem}")

    def _check_bytes(self) -> None:
        data = self._data
        if len(data) > MAX_IMAGE_BYTES:
            raise self.refusal(f"has {len(data)} bytes, and the limit is {MAX_IMAGE_BYTES}")
        if data.startswith(_JPEG_START) and data.count(_JPEG_SCAN) > _MAX_JPEG_SCANS:
            raise self.refusal(f"has more than {_MAX_JPEG_SCANS} scans")
        if data.startswith(_PNG_START) and sum(map(data.count, _PNG_INFLATED)) > _MAX_PNG_INFLATED:
            raise self.refusal(f"has more than {_MAX_PNG_INFLATED} chunks of compressed metadata")

    def _check_size(self, width: int, height: int) -> None:
        if not 0 < width * height <= MAX_IMAGE_PIXELS:
            problem = f"may have {MAX_IMAGE_PIXELS} pixels"
        elif max(width, height) > MAX_IMAGE_SIDE:
            problem = f"a side may have {MAX_IMAGE_SIDE} pixels"
        elif max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            problem = f"has one side more than {MAX_ASPECT_RATIO} times the other"
        else:
            return
        raise self.refusal(f"is {width} by {height}, and {problem}")


def _decoding_bytes_per_pixel(header: Image.Image) -> int:
    if header.format == "WEBP":
        # libwebp keeps two canvases and a working frame, from which Pillow makes two copies.
        return 5 * BYTES_PER_PIXEL
    # At most two copies exist at once: the decoded image and its RGB or upright version.
    num_bytes = 2 * BYTES_PER_PIXEL
    if header.format in ("JPEG", "MPO"):
        # For a file of several scans, libjpeg keeps two bytes for each sample beside the image.
        return max(num_bytes, BYTES_PER_PIXEL + 2 * len(header.getbands()))
    # An animation keeps one more copy, to draw its next frame on.
    return num_bytes + BYTES_PER_PIXEL * (header.format == "GIF" or "loop" in header.info)


def _to_rgb(image: Image.Image) -> Image.Image:
    """Converts a strip at a time, so that no intermediate copy has the size of the image."""
    image.load()
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    result, (width, height) = Image.new("RGB", image.size, None), image.size
    num_rows = _STRIP_PIXELS // width
    for top in range(0, height, num_rows):
        strip = image.crop((0, top, width, min(top + num_rows, height)))
        if strip.mode.startswith("I"):
            # Pillow would clip 16-bit grey instead of scaling it.
            strip = Image.fromarray((np.asarray(strip) >> 8).astype(np.uint8))
        if strip.has_transparency_data:
            white = Image.new("RGBA", strip.size, "white")
            strip = Image.alpha_composite(white, strip.convert("RGBA"))
        result.paste(strip.convert("RGB"), (0, top))
    return result


def _orientation(image: Image.Image) -> int:
    try:
        # A PNG's own method would decode the whole image, to look for tags after the pixels.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # Viewers show a file with damaged tags as it is stored.
        return 1
    return value if isinstance(value, int) and value in _TRANSPOSES else 1
