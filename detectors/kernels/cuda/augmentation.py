"""Augmentation of channels-last uint8 images, in one pass over memory for each step."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_PIXELS = tl.constexpr(512)  # pixels
TABLE_COLUMNS = tl.constexpr(
    20
)  # the inverse matrix, the mosaic center, and 4 tiles' shift and index


@triton.jit(do_not_specialize=["height", "width", "out_height", "out_width"])
def _warp_pixels(
    source: tl.tensor,
    output: tl.tensor,
    table: tl.tensor,
    fill: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
) -> None:
    image, pixel = (
        tl.program_id(1).to(tl.int64),
        tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS),
    )
    row = table + image * TABLE_COLUMNS
    u, v = pixel % out_width + 0.5, pixel // out_width + 0.5
    x = tl.load(row) * u + tl.load(row + 1) * v + tl.load(row + 2)
    y = tl.load(row + 3) * u + tl.load(row + 4) * v + tl.load(row + 5)
    tile = row + 8 + 3 * (x > tl.load(row + 6)) + 6 * (y > tl.load(row + 7))
    x, y = x - tl.load(tile) - 0.5, y - tl.load(tile + 1) - 0.5
    first_row = tl.load(tile + 2).to(tl.int64) * height
    output_mask = pixel < out_height * out_width
    for channel in tl.static_range(3):
        value = tl.zeros((BLOCK_PIXELS,), tl.float32)
        for corner in tl.static_range(4):
            i, j = tl.floor(x) + corner % 2, tl.floor(y) + corner // 2
            mask = output_mask & (i >= 0) & (i < width) & (j >= 0) & (j < height)
            pointer = source + ((first_row + j.to(tl.int32)) * width + i.to(tl.int32)) * 3 + channel
            corner_value = tl.where(mask, tl.load(pointer, mask, 0).to(tl.float32), fill)
            value += corner_value * (1 - tl.abs(x - i)) * (1 - tl.abs(y - j))
        pointer = output + (image * out_height * out_width + pixel) * 3 + channel
        tl.store(pointer, (value + 0.5).to(tl.uint8), output_mask)


@triton.jit(do_not_specialize=["pixel_count"])
def _recolor_pixels(
    source: tl.tensor, output: tl.tensor, matrices: tl.tensor, pixel_count: tl.tensor
) -> None:
    image, pixel = (
        tl.program_id(1).to(tl.int64),
        tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS),
    )
    pointer, mask = (image * pixel_count + pixel) * 3, pixel < pixel_count
    red, green = tl.load(source + pointer, mask), tl.load(source + pointer + 1, mask)
    blue = tl.load(source + pointer + 2, mask)
    for channel in tl.static_range(3):
        row = matrices + image * 9 + channel * 3
        value = tl.load(row) * red + tl.load(row + 1) * green + tl.load(row + 2) * blue
        tl.store(output + pointer + channel, tl.clamp(value + 0.5, 0, 255).to(tl.uint8), mask)


def warp_images(images: Tensor, table: Tensor, size: tuple[int, int], fill: float) -> Tensor:
    """Resample images [B, 3, H, W] bilinearly, by a `table` [B, TABLE_COLUMNS] on the CPU."""
    output = images.new_empty(len(images), *size, 3)
    with torch.cuda.device_of(images):
        _warp_pixels[-(-size[0] * size[1] // BLOCK_PIXELS.value), len(images)](
            _to_channels_last(images),
            output,
            _to_device(table, images),
            float(fill),
            *images.shape[2:],
            *size,
        )
    return output.permute(0, 3, 1, 2)


def recolor_images(images: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each image's colors by its matrix in `matrices` [B, 3, 3], on the CPU."""
    source, pixel_count = _to_channels_last(images), images.shape[2] * images.shape[3]
    output = torch.empty_like(source)
    with torch.cuda.device_of(images):
        _recolor_pixels[-(-pixel_count // BLOCK_PIXELS.value), len(images)](
            source, output, _to_device(matrices, images), pixel_count
        )
    return output.permute(0, 3, 1, 2)


def _to_channels_last(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).contiguous()


def _to_device(values: Tensor, images: Tensor) -> Tensor:
    return values.float().contiguous().to(images.device, non_blocking=True)
