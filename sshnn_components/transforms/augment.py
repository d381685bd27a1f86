"""Augmentation of a whole batch on its device, with different parameters for each sample.

Each transform samples its parameters separately from applying them, so that an image and its label can share them.
"""

import math
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor
from torch.nn import functional as F


def _sample_uniform(max_magnitude: float, *shape: int, device: torch.device) -> Tensor:
    return torch.empty(shape, device=device).uniform_(-max_magnitude, max_magnitude)


def _interpolate_knots(knots: Tensor, size: int) -> Tensor:
    """Interpolate (N, C, k, …) `knots` to a (N, C, size, …) field, cubically along each axis."""
    knot_count = knots.shape[-1]
    identity = torch.eye(knot_count, device=knots.device)
    weights = F.interpolate(identity[None, None], (knot_count, size), mode="bicubic")[0, 0]
    for _ in knots.shape[2:]:
        knots = knots.movedim(2, -1) @ weights
    return knots


def _sample_rotations(max_magnitude: float, sample_count: int, spatial_dims: int, device: torch.device) -> Tensor:
    """Return (sample_count, D, D) rotations by up to `max_magnitude` radians in each plane of D = `spatial_dims`."""
    rotations = identity = torch.eye(spatial_dims, device=device).repeat(sample_count, 1, 1)
    for first_axis, second_axis in combinations(range(spatial_dims), 2):
        angle, plane_rotation = _sample_uniform(max_magnitude, sample_count, device=device), identity.clone()
        plane_rotation[:, first_axis, first_axis] = plane_rotation[:, second_axis, second_axis] = angle.cos()
        plane_rotation[:, first_axis, second_axis] = -angle.sin()
        plane_rotation[:, second_axis, first_axis] = angle.sin()
        rotations = rotations @ plane_rotation
    return rotations


def _apply_box_blur(images: Tensor) -> Tensor:
    """Filter (N, C, *spatial) `images` with a separable box kernel of size 3 and replicate padding."""
    for axis in range(2, images.ndim):
        length = images.shape[axis]
        padded = torch.cat([images.narrow(axis, 0, 1), images, images.narrow(axis, length - 1, 1)], axis)
        images = (padded.narrow(axis, 0, length) + padded.narrow(axis, 2, length)).add_(images).div_(3)
    return images


def sample_sector_masks(sample_count: int, size: int, device: torch.device) -> Tensor:
    """Return (sample_count, size, size) masks of the pixels outside random 50° to 100° sectors that fill the square."""
    half_angle = math.radians(37.5) + _sample_uniform(math.radians(12.5), sample_count, 1, 1, device=device)
    lateral = torch.linspace(-1, 1, size, device=device) * half_angle.sin()
    axial = (
        torch.linspace(0, 1, size, device=device).view(-1, 1)
        + _sample_uniform(0.03, sample_count, 1, 1, device=device)
        + 0.03
    )
    return (lateral.abs() > axial * half_angle.tan()) | (lateral.hypot(axial) > 1.03)


def _sample_annotations(sample_count: int, size: int, device: torch.device) -> Tensor:
    """Return (sample_count, 1, size, size) masks of an ECG trace in the lower half and one line of text."""
    coordinates = torch.arange(size, device=device)
    rows, columns = coordinates.view(-1, 1), coordinates
    height, top, left = size * torch.rand(3, sample_count, 1, 1, 1, device=device)
    wave = F.interpolate(torch.randn(sample_count, 1, 1, size // 4, device=device) ** 3, (1, size), mode="bilinear")
    trace = (rows - (size + height) / 2 - wave * size / 128).abs() < 0.6
    text_line = ((rows - top).abs() < size / 50) & ((columns - left).abs() < size / 8)
    return trace | (text_line & (torch.rand(sample_count, 1, size, size, device=device) < 0.5))


@dataclass(frozen=True)
class RandomWarp:
    """Random rotation, zoom, stretch, shift, flip and elastic deformation, applied in one resampling.

    Args:
        degrees: the maximum rotation in each plane.
        zoom: the maximum absolute logarithm of the isotropic scale.
        stretch: the maximum absolute logarithm of each axis's additional scale.
        shift: the maximum translation, as a fraction of the output size.
        flip: the probability of a left-right flip. True is 0.5.
        elastic: the maximum standard deviation of the displacement, in pixels.
        cavity_scale_range: the range of the factor that scales the LV cavity's radius in half of the samples.
    """

    degrees: float = 0.0
    zoom: float = 0.0
    stretch: float = 0.0
    shift: float = 0.0
    flip: bool | float = False
    elastic: float = 0.0
    cavity_scale_range: tuple[float, float] | None = None

    @property
    def flip_probability(self) -> float:
        return 0.5 if self.flip is True else float(self.flip)

    def sample_grid(
        self, sample_count: int, input_size: int, size: int, device: torch.device, spatial_dims: int = 2
    ) -> Tensor:
        """Return (sample_count, size, …, spatial_dims) sampling grids, centred in inputs with sides of `input_size`."""
        rotation = _sample_rotations(math.radians(self.degrees), sample_count, spatial_dims, device)
        scale = (
            _sample_uniform(self.zoom, sample_count, 1, device=device)
            + _sample_uniform(self.stretch, sample_count, spatial_dims, device=device)
        ).exp()
        if self.flip:
            scale[:, 0] *= 1 - 2 * (torch.rand(sample_count, device=device) < self.flip_probability)
        matrix = rotation * scale.unsqueeze(1) * (size / input_size)
        origin = _sample_uniform(2 * self.shift * size / input_size, sample_count, spatial_dims, device=device)
        # The same as affine_grid, as a sum of one ramp along each axis, which is several times faster.
        coordinates = (2 * torch.arange(size, device=device) + 1) / size - 1
        grid = origin
        for axis in reversed(range(spatial_dims)):
            grid = (
                grid.unsqueeze(-1)
                + matrix[:, :, axis].view(sample_count, spatial_dims, *[1] * (grid.ndim - 1)) * coordinates
            )
        if self.elastic:
            strength = torch.rand(sample_count, 1, *[1] * spatial_dims, device=device) * (2 * self.elastic / input_size)
            grid += _interpolate_knots(
                torch.randn(sample_count, spatial_dims, *[size // 24 + 1] * spatial_dims, device=device) * strength,
                size,
            )
        return grid.movedim(1, -1)

    def scale_cavity(self, grid: Tensor, cavity: Tensor) -> Tensor:
        """Return the (N, H, W, 2) sampling `grid` with a radial scaling of each (N, S, S) `cavity` mask added.

        The area outside the cavity is preserved, so the myocardium thickens or thins. This simulates hypertrophic and
        dilated hearts, which a smooth random field does not.
        """
        if self.cavity_scale_range is None:
            return grid
        sample_count, length, _ = cavity.shape
        coordinates = (2 * torch.arange(length, device=grid.device) + 1) / length - 1
        projections = torch.stack([cavity.sum(dim=1), cavity.sum(dim=2)], dim=1).float()
        area = projections[:, 0].sum(dim=1).view(sample_count, 1, 1, 1)
        centre = (projections @ coordinates).view(sample_count, 1, 1, 2) / area.clamp_min(1)
        squared_factor = (
            torch.empty_like(area).uniform_(*self.cavity_scale_range).where(torch.rand_like(area) < 0.5, 1.0) ** 2
        )
        squared_radius, offset = area * (2 / length) ** 2 / math.pi, grid - centre
        squared_distance = (offset[..., :1].square() + offset[..., 1:].square()).clamp_min(1e-12)
        scale = torch.where(
            squared_distance < squared_factor * squared_radius,
            1 / squared_factor,
            1 + (1 - squared_factor) * squared_radius / squared_distance,
        )
        return centre + offset * scale.sqrt()

    @staticmethod
    def apply_grid(maps: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
        """Resample (N, C, *spatial) `maps` at `grid`, with zero padding. Use `mode="nearest"` for labels."""
        return F.grid_sample(maps.float(), grid, mode=mode, align_corners=False)


@dataclass(frozen=True)
class RandomIntensity:
    """Random intensity changes of (N, C, *spatial) images with values of about 0 to 1. Labels are unaffected.

    Args:
        gamma: the maximum absolute logarithm of the exponent.
        gain: the maximum absolute logarithm of the scale.
        bias: the standard deviation of the logarithm of a smooth bias field.
        offset: the maximum absolute additive shift.
        blur: the strength of blurring or sharpening.
        noise: the maximum standard deviation of Gaussian noise.
        sector: the probability of masking an echo with another sector. Annotators label beyond a sector's edge too.
        marks: the probability of adding an ECG trace and text.
    """

    gamma: float = 0.0
    gain: float = 0.0
    bias: float = 0.0
    offset: float = 0.0
    blur: float = 0.0
    noise: float = 0.0
    sector: float = 0.0
    marks: float = 0.0

    def sample_parameters(self, images: Tensor) -> dict[str, Tensor]:
        """Sample the parameters for (N, C, *spatial) `images`, as tensors that broadcast to them."""
        spatial_dims, device = images.ndim - 2, images.device
        shape = (len(images), 1, *[1] * spatial_dims)
        field = _interpolate_knots(
            self.bias * torch.randn(len(images), 1, *[4] * spatial_dims, device=device), images.shape[-1]
        )
        parameters = {
            "gamma": _sample_uniform(self.gamma, *shape, device=device).exp(),
            "gain": (_sample_uniform(self.gain, *shape, device=device) + field).exp(),
            "offset": _sample_uniform(self.offset, *shape, device=device),
            "blur": self.blur * (_sample_uniform(0.8, *shape, device=device) + 0.2),
            "noise": self.noise * torch.rand(shape, device=device) ** 2 * torch.randn_like(images),
        }
        if self.sector:
            outside = sample_sector_masks(len(images), images.shape[-1], device).unsqueeze(1)
            parameters["gain"] *= ~(outside & (torch.rand(shape, device=device) < self.sector))
        if self.marks:
            brightness = torch.rand(shape, device=device) * (torch.rand(shape, device=device) < self.marks)
            parameters["noise"] += brightness * _sample_annotations(len(images), images.shape[-1], device)
        return parameters

    @staticmethod
    def apply_parameters(images: Tensor, parameters: dict[str, Tensor]) -> Tensor:
        """Apply the sampled `parameters` to (N, C, *spatial) `images`."""
        images = images.clamp_min(1e-6) ** parameters["gamma"] * parameters["gain"] + parameters["offset"]
        return images.lerp(_apply_box_blur(images), parameters["blur"]) + parameters["noise"]

    def __call__(self, images: Tensor) -> Tensor:
        return self.apply_parameters(images, self.sample_parameters(images))
