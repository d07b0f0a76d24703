"""Extract regions of interest from feature maps and images."""

import torch
from torch import Tensor
from torch.nn import functional as F

from detectors.ops.boxes import box_centers, box_wh
from detectors.ops.tracing import is_exporting

SAMPLES_PER_BIN = 2


def roi_align(features: Tensor, regions: Tensor, output_size: int, stride: int) -> Tensor:
    """Apply RoIAlign (He et al. 2017) to `features` [B, C, H, W] of the given `stride`.

    `regions` is [B, R, 4], inside the image; the result is [B, R, output_size, output_size, C].
    Bilinear sampling is separable, so this is two matrix products. Unlike torchvision's operator,
    they use all cores and support half precision.
    """
    batch_size, channels, height, width = features.shape
    sample_count = output_size * SAMPLES_PER_BIN
    sample_offsets = (torch.arange(sample_count, device=regions.device) + 0.5) / sample_count

    def compute_weights(axis: int, cell_count: int) -> Tensor:
        points = (
            regions[..., axis, None] + box_wh(regions)[..., axis, None] * sample_offsets
        ) / stride - 0.5
        distance = points.clamp(0, cell_count - 1)[..., None] - torch.arange(
            cell_count, device=points.device
        )
        return (
            (1 - distance.abs()).relu().unflatten(2, (output_size, -1)).mean(3).to(features.dtype)
        )

    feature_rows = features.permute(0, 2, 3, 1).reshape(batch_size, height, width * channels)
    y_weights, x_weights = (
        compute_weights(1, height).flatten(1, 2),
        compute_weights(0, width)[:, :, None],
    )

    def pool_images(images: slice) -> Tensor:
        pooled_rows = y_weights[images] @ feature_rows[images]
        return x_weights[images] @ pooled_rows.view(
            pooled_rows.shape[0], -1, output_size, width, channels
        )

    if is_exporting():
        return pool_images(slice(None))
    # One image at a time, which keeps the intermediate tensor small.
    return torch.cat([pool_images(slice(image, image + 1)) for image in range(batch_size)])


def roi_pool(features: Tensor, regions: Tensor, output_size: int, stride: int) -> Tensor:
    """Apply RoI max pooling (Girshick 2015), with the arguments and shapes of `roi_align`."""
    from torchvision import ops  # slow to import

    image_index = torch.arange(regions.shape[0], device=regions.device).view(-1, 1, 1)
    rois = torch.cat([image_index + 0 * regions[..., :1], regions], 2).flatten(0, 1)
    pooled = ops.roi_pool(features.float(), rois, output_size, 1 / stride)
    return pooled.to(features.dtype).permute(0, 2, 3, 1).unflatten(0, regions.shape[:2])


def warp_regions(
    images: Tensor, regions: Tensor, output_size: int, context_fraction: float
) -> Tensor:
    """Resize `regions` [B, R, 4] of `images` [B, 3, H, W] to [B * R, 3, output_size, output_size].

    On each side, `context_fraction` of the output shows the image around the region.
    """
    sample_offsets = (
        (torch.arange(output_size, device=images.device) + 0.5) / output_size - 0.5
    ) / (1 - 2 * context_fraction)
    x, y = (box_centers(regions)[..., None] + box_wh(regions)[..., None] * sample_offsets).unbind(2)
    # Clamping emulates padding_mode="border", which some devices lack.
    height, width = images.shape[2:]
    x = (2 * x).clamp(min=1).clamp(max=2 * width - 1) / width - 1
    y = (2 * y).clamp(min=1).clamp(max=2 * height - 1) / height - 1
    grid = torch.stack(torch.broadcast_tensors(x[:, :, None], y[..., None]), -1).flatten(1, 2)
    crops = F.grid_sample(images.float(), grid, align_corners=False)
    crops = crops.unflatten(2, (-1, output_size)).permute(0, 2, 3, 4, 1).contiguous().flatten(0, 1)
    return crops.to(images.dtype).permute(0, 3, 1, 2)
