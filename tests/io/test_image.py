import base64
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from detectors.datasets import read_dataset
from detectors.errors import DataError
from detectors.io.image import read_image, read_image_header
from tests.datasets.helpers import get_problem_locations
from tests.helpers import list_named_boxes, make_voc_xml, write_image

HEIC = (  # a blank 64 x 64 image
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAVZtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAA"
    "AAAAAAAAAAACJpbG9jAAAAAERAAAEAAQAAAAABegABAAAAAAAAAB0AAAAjaWluZgAAAAAAAQAAABVpbmZlAgAAAAAB"
    "AABodmMxAAAAAA5waXRtAAAAAAABAAAA1mlwcnAAAAC3aXBjbwAAAHhodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADw"
    "NgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQArQgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbqSSmubgIaDAgA"
    "AAMAyAAAAwAIQGIAAQAHRAHBcrAiQAAAABNjb2xybmNseAABAA0ABoAAAAAUaXNwZQAAAAAAAABAAAAAQAAAABBwaX"
    "hpAAAAAAMICAgAAAAXaXBtYQAAAAAAAAABAAEEgQIDBAAAACVtZGF0AAAAGSgBrxOA5qhw0//+JpR//Trnh+nl0tJ5"
    "v3w="
)


def make_image():
    """64 x 48, dark except for a white box at xyxy (8, 4, 24, 16)."""
    pixels = np.full((48, 64, 3), (60, 20, 0), np.uint8)
    pixels[4:16, 8:24] = 255
    return Image.fromarray(pixels)


def save_with_orientation(path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    make_image().save(path, exif=exif, quality=100)


def find_white_box(pixels):
    rows, columns = np.nonzero(pixels[..., 2] > 128)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


@pytest.mark.parametrize("suffix", ["JPG", "png", "WebP", "tiff", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    save_with_orientation(path := tmp_path / f"a.{suffix}", orientation)
    save_with_orientation(tmp_path / "reference.png", orientation)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "reference.png")))
    assert find_white_box(read_image(path)) == find_white_box(expected)
    assert read_image_header(path).size == expected.shape[:2]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_annotated_on_stored_pixels_follow_exif_orientation(tmp_path, orientation):
    save_with_orientation(tmp_path / "a.jpg", orientation)
    transposed_box = find_white_box(read_image(tmp_path / "a.jpg"))
    for xml in (
        make_voc_xml([("cat", 8, 4, 24, 16)], 64, 48),
        make_voc_xml([("cat", *transposed_box)], 48, 64),
    ):
        (tmp_path / "a.xml").write_text(xml)
        assert list_named_boxes(read_dataset(tmp_path)) == [("cat", *transposed_box)]


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("LA", "png"), ("P", "png"), ("RGBA", "png"), ("CMYK", "tif"), ("RGB", "BMP")],
)
def test_every_mode_decodes_as_its_rgb_equivalent(tmp_path, mode, suffix):
    expected = make_image().convert("L").convert("RGB") if mode[0] == "L" else make_image()
    expected.convert(mode, palette=Image.Palette.ADAPTIVE).save(
        path := tmp_path / f"数据 é.{suffix}"
    )
    assert np.array_equal(read_image(path), expected)


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("is_gray", [True, False])
def test_12_bit_values_in_16_bit_file_are_scaled_to_full_range(tmp_path, suffix, is_gray):
    expected = np.asarray(make_image().convert("L").convert("RGB") if is_gray else make_image())
    values = (expected / 255 * 4095).round().astype(np.uint16)
    cv2.imwrite(
        str(path := tmp_path / f"a.{suffix}"), values[..., 0] if is_gray else values[..., ::-1]
    )
    assert np.array_equal(read_image(path), expected)


def test_truncated_jpeg_is_rejected_and_trailing_bytes_are_accepted(tmp_path):
    path = write_image(tmp_path / "a.jpg")
    content, expected = path.read_bytes(), read_image(path)
    path.write_bytes(content + b"motion photo")
    assert (
        np.array_equal(read_image(path), expected)
        and path.read_bytes() == content + b"motion photo"
    )
    path.write_bytes(content[:-500])
    with pytest.raises(DataError, match=r"a\.jpg cannot be decoded: .*truncated"):
        read_image(path)
    assert path.read_bytes() == content[:-500]


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_pixel_limit_is_checked_from_the_header(tmp_path, side):
    content = bytearray(write_image(tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(DataError, match="exceeds the limit of 160,000,000 pixels"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("background", "foreground", "dtype", "channel_count"),
    [
        (-25, -5, np.float32, 1),
        (-1000, -100, np.int16, 1),
        (29_000, 29_400, np.uint16, 1),
        (-25, -5, np.float64, 1),
        (0.001, 0.004, np.float32, 3),
    ],
)
def test_signed_and_floating_point_images_stay_visible(
    tmp_path, background, foreground, dtype, channel_count
):
    values = np.full((48, 64, channel_count), background, dtype)
    values[4:16, 8:24] = foreground
    values[40, 40] = 32_000 if dtype != np.float32 else np.nan  # a hot pixel
    tifffile.imwrite(
        path := tmp_path / "a.tif",
        values.squeeze(),
        photometric="rgb" if channel_count == 3 else None,
    )
    assert read_image_header(path)[::2] == ((48, 64), True)
    assert find_white_box(read_image(path)[:30]) == (8, 4, 24, 16)


@pytest.mark.parametrize(("foreground", "background"), [(0, 255), (255, 0)])
def test_foreground_on_transparent_background_stays_visible(tmp_path, foreground, background):
    pixels = np.full((48, 64, 4), (foreground, foreground, foreground, 0), np.uint8)
    pixels[4:16, 8:24, 3] = 255
    Image.fromarray(pixels).save(path := tmp_path / "a.png")
    assert (read_image(path)[10, 10, 0], read_image(path)[0, 0, 0]) == (foreground, background)


def test_high_bit_depth_images_use_one_range_and_blank_ones_are_reported(tmp_path):
    for name, brightest in (("bright", 4000), ("dim", 1000), ("dark", 40)):
        values = np.zeros((48, 64), np.uint16)
        values[4:16, 8:24] = brightest
        cv2.imwrite(str(tmp_path / f"{name}.png"), values)
        (tmp_path / f"{name}.xml").write_text(make_voc_xml())
    dataset = read_dataset(tmp_path)
    assert dataset.value_range == (0, 4000)
    assert read_image(tmp_path / "dim.png", value_range=dataset.value_range).max() == 64
    assert get_problem_locations(dataset, "nearly blank") == [str(tmp_path / "dark.png")]
    configured_dataset = read_dataset(tmp_path, value_range=[0, 1000])
    assert configured_dataset.value_range == (0, 1000) and not configured_dataset.problems


def test_heic_image_opens_or_error_names_the_extra(tmp_path, monkeypatch):
    (path := tmp_path / "IMG_1.HEIC").write_bytes(base64.b64decode(HEIC))
    assert read_image(path).shape == (64, 64, 3) and read_image_header(path).size == (64, 64)
    monkeypatch.setattr("detectors.io.image._can_read_heic", lambda: False)
    with pytest.raises(DataError, match=r"IMG_1\.HEIC is a HEIC image.*\[heic\]"):
        read_image(path)
