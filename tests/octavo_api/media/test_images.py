"""Reading image files, and their layout against transformers' image processors."""

import io
import random
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageOps
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from octavo_api.errors import OctavoError
from octavo_api.media.image_files import MAX_IMAGE_BYTES, ImageFile
from octavo_api.media.image_layout import layout_of
from octavo_api.v1.executor_pb2 import ImageConfig
from tests.support.vision import file_of, picture, png

WHOLE = ImageConfig(patch_size=14, merge_size=2, min_pixels=3136, max_pixels=1003520)
TILED = ImageConfig(patch_size=16, merge_size=4, tile_size=512, longest_edge=2048, splits=True)


def with_chunks(kind, body, count):
    """A PNG with these chunks before its pixels."""
    chunk = struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    data = png(9, 9)
    return data[:33] + chunk * count + data[33:]


def claiming(width, height):
    """A PNG whose header has that size, and which lacks the pixels."""
    data = png(1, 1)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "is not a readable PNG, JPEG, WebP or GIF"),
        (file_of(picture(9, 9), "TIFF"), "is not a readable"),
        (file_of(picture(9, 9), "BMP"), "is not a readable"),
        (png(9, 9)[:20], "is not a readable"),
        (png(9, 9) + bytes(MAX_IMAGE_BYTES), "bytes, and the limit is"),
        (claiming(6000, 6000), "is 6000 by 6000, and may have 33554432 pixels"),
        (claiming(10_000, 10_000), "33554432 pixels"),
        (claiming(100_000, 100_000), "33554432 pixels"),
        (file_of(picture(9, 9), "JPEG") + b"\xff\xda" * 500, "more than 500 scans"),
        (png(402, 2), "one side more than 200 times the other"),
        (claiming(1 << 25, 1), "is 33554432 by 1, and a side may have 65535 pixels"),
        (claiming(400, 70_000), "a side may have 65535 pixels"),
        (with_chunks(b"iCCP", b"a\0\0" + zlib.compress(bytes(10**6)), 65), "compressed metadata"),
        (with_chunks(b"zTXt", b"a\0\0" + zlib.compress(bytes(10**6)), 20), "is not a readable"),
        (with_chunks(b"abCd", b"", 30_000), "too many parts in its header"),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("config", [WHOLE, TILED], ids=["whole", "tiled"])
def test_the_header_is_enough_to_refuse(data, problem, config):
    with pytest.raises(OctavoError, match=f"prompt.chat: image 3 .*{problem}"):
        layout_of(ImageFile(data, 3), config)


def test_an_image_is_refused_by_the_memory_that_its_format_takes():
    image = Image.new("L", (5000, 5000))
    assert layout_of(ImageFile(file_of(image), 1), TILED).peak_bytes >= 2 * 4 * 5000**2
    with pytest.raises(OctavoError, match="takes 477 MiB to decode and resize"):
        layout_of(ImageFile(file_of(image, "WEBP", lossless=True, method=0), 1), TILED)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L", "1"])
def test_an_image_of_many_strips_is_converted_as_if_whole(mode):
    image = picture(900, 700)
    image.putalpha(picture(900, 700, 1).convert("L"))
    data = file_of(image.convert(mode))
    white = Image.new("RGBA", image.size, "white")
    expected = Image.alpha_composite(white, Image.open(io.BytesIO(data)).convert("RGBA"))
    assert np.array_equal(ImageFile(data, 1).decode(), expected.convert("RGB"))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
def test_a_file_that_is_cut_short_is_refused(kind):
    data = file_of(picture(200, 200), kind)
    with pytest.raises(OctavoError, match=r"cut short|not a readable"):
        ImageFile(data[: len(data) * 3 // 4], 1).decode()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_every_orientation_is_set_upright(kind):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = file_of(picture(12, 8), kind, exif=exif)
        file, expected = ImageFile(data, 1), ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert file.size == expected.size
        assert np.array_equal(file.decode(), expected)


def test_deep_grey_is_scaled_and_a_clear_colour_is_white():
    grey = Image.fromarray(np.array([[0x4000, 0xFF00]], np.uint16))
    assert np.asarray(ImageFile(file_of(grey), 1).decode())[0].tolist() == [[64] * 3, [255] * 3]
    clear = file_of(Image.new("P", (1, 1)), "GIF", transparency=0)
    assert ImageFile(clear, 1).decode().getpixel((0, 0)) == (255, 255, 255)


def sizes():
    draw = random.Random(0)
    return [tuple(int(2 ** draw.uniform(0, 12.5)) for _ in range(2)) for _ in range(3000)]


def test_whole_images_have_transformers_sizes():
    for size in sizes():
        if max(size) <= 200 * min(size):
            expected = smart_resize(*size[::-1], 28, WHOLE.min_pixels, WHOLE.max_pixels)
            assert (
                layout_of(SimpleNamespace(size=size, decoding_bytes=0), WHOLE).piece
                == expected[::-1]
            )


@pytest.mark.parametrize("num_tokens", [70, 280])
def test_images_that_fill_an_area_have_transformers_sizes(num_tokens):
    area = num_tokens * 48**2
    config = ImageConfig(patch_size=16, merge_size=3, max_pixels=area, fills_max_pixels=True)
    for size in sizes():
        expected = get_aspect_ratio_preserving_size(*size[::-1], 16, 9 * num_tokens, 3)
        layout = layout_of(SimpleNamespace(size=size, decoding_bytes=0), config)
        assert layout.piece == expected[::-1]


@pytest.mark.parametrize(("side", "edge"), [(512, 2048), (364, 1820), (384, 1000), (512, 5000)])
def test_tiled_images_have_transformers_sizes(side, edge, monkeypatch):
    def resize(self, image, size, **options):
        return np.broadcast_to(0, (3, size.height, size.width))

    monkeypatch.setattr(Idefics3ImageProcessorPil.__base__, "resize", resize)
    processor = Idefics3ImageProcessorPil(size={"longest_edge": edge})
    config = ImageConfig(patch_size=4, merge_size=1, tile_size=side, longest_edge=edge, splits=True)
    for size in sizes():
        first = processor.resize(np.broadcast_to(0, (3, *size[::-1])), processor.size)
        second = processor.resize_for_vision_encoder(first, side)
        layout = layout_of(SimpleNamespace(size=size, decoding_bytes=0), config)
        assert layout.scalings == [first.shape[:0:-1], second.shape[:0:-1]]
