"""Synthetic cardiac images in the directory layouts of the published data sets, for the demo and the tests."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import ndimage

from sshnn_components.files import write_text
from sshnn_components.io import Scan, write_nifti
from sshnn_components.io.scan import LPS_TO_RAS

WHOLE_HEART_VALUES = (205, 420, 500, 550, 600, 820, 850)
#: Maps a contraction from 0 (ED) to 1 (ES) to an image and its labels.
PhantomRenderer = Callable[[float], tuple[np.ndarray, np.ndarray]]


def _is_in_ellipsoid(
    points: np.ndarray, centre: tuple[float, ...], radii: tuple[float, ...] | np.ndarray
) -> np.ndarray:
    return (((points - centre) / radii) ** 2).sum(axis=-1) < 1


def _compute_coordinates(
    shape: tuple[int, ...], spacing: tuple[float, ...], angle: float, shift: np.ndarray
) -> np.ndarray:
    """Return each voxel's position in mm from the heart's centre, rotated by `angle` about the third axis."""
    points = (np.moveaxis(np.indices(shape), 0, -1) - (np.array(shape) - 1) / 2) * spacing
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    points[..., :2] = (points[..., :2] - shift) @ rotation
    return points


def _generate_texture(rng: np.random.Generator, shape: tuple[int, ...], sigma: float) -> np.ndarray:
    field = ndimage.gaussian_filter(rng.standard_normal(shape), sigma)
    return field / field.std()


def create_echo_phantom(
    seed: int, shape: tuple[int, int] = (144, 120), spacing: float = 1.2, chambers: int = 2
) -> PhantomRenderer:
    """Return a renderer of apical views. Labels: 1 LV, 2 myocardium, 3 left atrium.

    Args:
        seed: determines the anatomy and the speckle.
        shape: (W, H) in pixels.
        spacing: the pixel size in mm.
        chambers: 2 or 4.
    """
    rng = np.random.default_rng(seed)
    points = _compute_coordinates(shape, (spacing, spacing), rng.uniform(-0.2, 0.2), rng.uniform(-6, 6, 2))
    size, wall_mm = rng.uniform((19, 54), (25, 64)), rng.uniform(7, 11)
    lateral, axial = np.indices(shape) - np.array([shape[0] / 2, 0])[:, None, None]
    sector = (np.abs(lateral) < 0.8 * axial + 2) & (np.hypot(lateral, axial) < shape[1])
    tissue = 0.35 + 0.08 * _generate_texture(rng, shape, 8 / spacing)

    def render_phase(contraction: float) -> tuple[np.ndarray, np.ndarray]:
        radii, base = size * (1 - np.array([0.25, 0.1]) * contraction), 22 - 6 * contraction
        is_ventricular = points[..., 1] < base
        labels = 3 * (_is_in_ellipsoid(points, (0, base + 16), (17 + 3 * contraction, 22)) & ~is_ventricular)
        labels[_is_in_ellipsoid(points, (0, base - 6), radii + wall_mm) & is_ventricular] = 2
        labels[_is_in_ellipsoid(points, (0, base - 6), radii) & is_ventricular] = 1
        right_heart_offset = -radii[0] - wall_mm - 12
        right_heart = _is_in_ellipsoid(points, (right_heart_offset, base - 16), (15, 30)) | _is_in_ellipsoid(
            points, (right_heart_offset + 2, base + 22), (15, 18)
        )
        background = np.where(right_heart & (chambers == 4), 0.08, tissue)
        echo = np.choose(labels, [background, 0.08, 0.65, 0.12]) * rng.rayleigh(0.8, shape)
        image = 255 * ndimage.gaussian_filter(echo, 0.9).clip(0.01, 1) * sector
        return image.astype(np.uint8), labels.astype(np.uint8)

    return render_phase


def create_short_axis_phantom(
    seed: int, shape: tuple[int, int, int] = (96, 104, 6), spacing: tuple[float, ...] = (1.8, 1.8, 10.0)
) -> PhantomRenderer:
    """Return a renderer of stacks of (X, Y, Z) `shape` and `spacing` in mm, with the anatomy that `seed` gives.

    Labels: 1 RV, 2 myocardium, 3 LV.
    """
    rng = np.random.default_rng(seed)
    points = _compute_coordinates(shape, spacing, rng.uniform(-0.8, 0.8), rng.uniform(-10, 10, 2))
    length = shape[2] * spacing[2]
    radius, wall_mm = rng.uniform(21, 29), rng.uniform(7, 10)
    tissue = (0.4 + 0.13 * _generate_texture(rng, shape, 5 / spacing[0])) * _is_in_ellipsoid(
        points, (0, 0, 0), (85, 78, 1e4)
    )

    def render_phase(contraction: float) -> tuple[np.ndarray, np.ndarray]:
        cavity = np.array([radius * (1 - 0.3 * contraction)] * 2 + [1.05 * length])
        base = (0, 0, -length / 2)
        labels = 1 * _is_in_ellipsoid(points, (-cavity[0] - 4, 0, base[2]), cavity * (1.2, 1.4, 0.9))
        labels[points[..., 2] < base[2] + 8 * contraction] = 0  # the RV's base descends in systole
        labels[_is_in_ellipsoid(points, base, cavity + wall_mm + 2 * contraction)] = 2
        labels[_is_in_ellipsoid(points, base, cavity)] = 3
        return _simulate_magnitude_image(rng, np.choose(labels, [tissue, 0.85, 0.18, 0.95])), labels.astype(np.uint8)

    return render_phase


def create_whole_heart_phantom(
    seed: int, shape: tuple[int, int, int] = (64, 64, 40), spacing: tuple[float, ...] = (2.2, 2.2, 2.8)
) -> tuple[np.ndarray, np.ndarray]:
    """Return an image of (X, Y, Z) `shape` and `spacing` in mm, and its labels, with the anatomy that `seed` gives.

    It has four chambers and two vessels, with MM-WHS's label values.
    """
    rng = np.random.default_rng(seed)
    points = _compute_coordinates(shape, spacing, rng.uniform(-0.3, 0.3), rng.uniform(-6, 6, 2)) * rng.uniform(0.9, 1.1)
    ellipsoids = {
        5: ((-20, -14, -18), (24, 22, 26)),
        1: ((18, -4, -18), (28, 28, 32)),
        3: ((18, -4, -18), (19, 19, 24)),
        2: ((16, 26, 20), (22, 14, 15)),
        4: ((-32, 18, 8), (17, 19, 20)),
        6: ((-6, 0, 30), (11, 11, 22)),
        7: ((18, -22, 32), (13, 9, 16)),
    }
    classes = np.zeros(shape, np.uint8)
    for index, (centre, radii) in ellipsoids.items():
        classes[_is_in_ellipsoid(points, centre, radii)] = index
    tissue = 0.3 + 0.06 * _generate_texture(rng, shape, 6 / spacing[0])
    image = np.where(classes, np.array([0, 0.12, 0.85, 0.95, 0.6, 0.7, 1.1, 0.5])[classes], tissue)
    return _simulate_magnitude_image(rng, image), np.array([0, *WHOLE_HEART_VALUES], np.uint16)[classes]


def _simulate_magnitude_image(rng: np.random.Generator, signal: np.ndarray) -> np.ndarray:
    blurred = ndimage.gaussian_filter(signal, (0.6, 0.6, 0))
    return (400 * np.abs(blurred + rng.normal(0, 0.03, signal.shape))).astype(np.int16)


def save_array(path: Path, array: np.ndarray, spacing: tuple[float, ...]) -> None:
    """Write `array` to `path` as NIfTI, with LPS axes and the voxel size `spacing` in mm."""
    write_nifti(path, array, Scan(array, LPS_TO_RAS @ np.diag([*(*spacing, 1.0)[:3], 1.0])))


def _write_cine(
    stem: Path,
    suffixes: tuple[str, str, str],
    render_phase: PhantomRenderer,
    spacing: tuple[float, ...],
    info_file_name: str,
) -> None:
    """Write ED and ES with their labels, a five-frame sequence from ED to ES, and the info file."""
    frames = [render_phase(contraction) for contraction in np.linspace(0, 1, 5)]
    for suffix, (image, labels) in zip(suffixes, (frames[0], frames[-1]), strict=False):
        save_array(Path(f"{stem}_{suffix}.nii.gz"), image, spacing)
        save_array(Path(f"{stem}_{suffix}_gt.nii.gz"), labels, spacing)
    save_array(Path(f"{stem}_{suffixes[2]}.nii.gz"), np.stack([image for image, _ in frames], axis=-1), spacing)
    write_text(stem.with_name(info_file_name), "ED: 1\nES: 5\n")


def write_camus(root: Path, patient_count: int = 24) -> None:
    """Write echo phantoms of `patients` patients below `root`, in the layout of CAMUS."""
    names = [f"patient{patient_number:04}" for patient_number in range(1, patient_count + 1)]
    for patient_number, name in enumerate(names):
        for view in (2, 4):
            stem = root / "database_nifti" / name / f"{name}_{view}CH"
            _write_cine(
                stem,
                ("ED", "ES", "half_sequence"),
                create_echo_phantom(10 * patient_number + view),
                (1.2, 1.2),
                f"Info_{view}CH.cfg",
            )
    holdout_count = max(1, patient_count // 8)
    for split, members in (
        ("testing", names[:holdout_count]),
        ("validation", names[holdout_count : 2 * holdout_count]),
        ("training", names[2 * holdout_count :]),
    ):
        write_text(root / "database_split" / f"subgroup_{split}.txt", "\n".join(members))


def write_acdc(root: Path, patient_count: int = 20) -> None:
    """Write short-axis phantoms of `patients` patients below `root`, in the layout of ACDC."""
    for patient_number in range(1, patient_count + 1):
        stem = root / "training" / f"patient{patient_number:03}" / f"patient{patient_number:03}"
        _write_cine(
            stem, ("frame01", "frame05", "4d"), create_short_axis_phantom(patient_number), (1.8, 1.8, 10.0), "Info.cfg"
        )


def write_mmwhs(root: Path, patient_count: int = 12, modality: str = "mr") -> None:
    """Write whole-heart phantoms of `patients` patients below `root`, in the layout of MM-WHS for `modality`."""
    for patient_number in range(1001, 1001 + patient_count):
        image, labels = create_whole_heart_phantom(patient_number)
        stem = root / f"{modality}_train" / f"{modality}_train_{patient_number}"
        save_array(Path(f"{stem}_image.nii.gz"), image, (2.2, 2.2, 2.8))
        save_array(Path(f"{stem}_label.nii.gz"), labels, (2.2, 2.2, 2.8))
