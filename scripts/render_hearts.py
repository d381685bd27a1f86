"""Synthetic substitutes for MM-WHS: adult-sized hearts in a whole chest, rendered from HVSMR's label maps.

    python -m scripts.render_hearts HVSMR_LABELS OUT

OUT gets mr_train/ and ct_train/, each with 20 volumes of 512 × 512 × 160 voxels of 0.78 × 0.78 × 1.6 mm. The shapes
are real hearts' and the images are crude, so a score on them shows that the pipeline works at this size, and no more.
"""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from sshnn_components import phantoms

SHAPE, SPACING = np.array([512, 512, 160]), np.array([0.78, 0.78, 1.6])
COARSE = np.array([2, 2, 1])  # the chest is rendered on voxels this many times as large
#: From HVSMR's LV, RV, LA, RA, aorta and pulmonary artery. MM-WHS doesn't label the venae cavae.
VALUES = np.array([0, 500, 600, 420, 550, 820, 850, 0, 0], np.uint16)
VALVES = [(3, 1), (1, 5), (4, 2), (2, 6)]  # between those classes
MYOCARDIUM, LV_ML, WALL_MM = 205, 130, 9
#: Air, lung, fat, soft tissue, bone, the left heart's blood, the right heart's, and muscle. Then the noise.
INTENSITIES = {"mr": ([5, 30, 520, 260, 120, 800, 760, 210], 35), "ct": ([-1000, -820, -90, 50, 550, 380, 230, 95], 22)}


def select_hearts(label_directory: Path, count: int) -> list[nib.Nifti1Image]:
    """Return `count` label maps from `label_directory`, largest first, preferring those with normal anatomy.

    Normal means that the LV lies left of the RV, and that each pair of `VALVES` is adjacent.
    """
    candidates = []
    for path in sorted(label_directory.rglob("*.nii.gz")):
        image = nib.as_closest_canonical(nib.load(path))
        classes = np.asanyarray(image.dataobj).astype(np.uint8)
        sizes = np.bincount(classes.ravel(), minlength=9) * np.prod(image.header.get_zooms())
        if sizes[1:7].all():
            left, right = ndimage.center_of_mass(classes > 0, classes, [1, 2])
            is_connected = all((ndimage.binary_dilation(classes == a) & (classes == b)).any() for a, b in VALVES)
            candidates.append((left[0] < right[0] and is_connected, sizes[1], path, image))
    return [image for *_, image in sorted(candidates, key=lambda entry: entry[:3], reverse=True)[:count]]


def render_chest(heart: nib.Nifti1Image, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the tissue indices into `INTENSITIES` and the labels of a chest around `heart`, with LPS axes."""
    shape, spacing = SHAPE // COARSE, SPACING * COARSE
    source_classes = np.asanyarray(heart.dataobj).astype(np.uint8)[::-1, ::-1]
    source_spacing = np.array(heart.header.get_zooms())
    mean_ventricle_ml = np.isin(source_classes, (1, 2)).sum() * source_spacing.prod() / 2000
    steps = spacing / source_spacing / (rng.uniform(0.85, 1.15) * LV_ML / mean_ventricle_ml) ** (1 / 3)
    centre = (np.array([20, -20, 0]) + rng.uniform(-15, 15, 3)) / spacing + shape / 2
    offset = np.array(ndimage.center_of_mass(source_classes > 0)) - centre * steps
    classes = ndimage.affine_transform(source_classes, steps, offset, tuple(shape), order=0)
    wall = (ndimage.distance_transform_edt(classes != 1, spacing) < WALL_MM) & (classes == 0)
    heart_distance_mm = ndimage.distance_transform_edt((classes == 0) & ~wall, spacing)

    x, y, z = (
        (np.arange(n) - n / 2).reshape(view) * mm
        for n, mm, view in zip(shape, spacing, [(-1, 1, 1), (-1, 1), -1], strict=True)
    )
    body = np.hypot(x / rng.uniform(160, 190), y / rng.uniform(115, 135)) + 0 * z
    is_lung = (body < 0.82) & (np.abs(x) > 25) & (z > 25 * np.cos(x / 40) - 95) & (heart_distance_mm > 7)
    is_bone = (np.hypot(x, y - 80) < 18) | ((np.abs(body - 0.86) < 0.03) & (np.sin(z / 4.5) > 0.4))
    is_vessel = np.hypot(x - 30, y - 60) < 12  # the descending aorta, which has no label
    rules = [
        (np.isin(classes, (1, 3, 5)), 5), (classes > 0, 6), (wall | (heart_distance_mm < 2.5), 7),
        (heart_distance_mm < 6, 2), (body > 1, 0), (is_vessel, 5), (is_bone, 4), (is_lung, 1), (body > 0.92, 2),
    ]  # fmt: skip
    tissue = np.select(
        [np.broadcast_to(condition, classes.shape) for condition, _ in rules], [index for _, index in rules], 3
    )
    return tissue, np.where(wall, MYOCARDIUM, VALUES[classes]).astype(np.uint16)


def render_image(tissue: np.ndarray, modality: str, rng: np.random.Generator) -> np.ndarray:
    """Return the int16 image of `SHAPE` that `modality` gives for the coarse `tissue` indices."""
    levels, noise = INTENSITIES[modality]
    image = (np.array(levels) * rng.uniform(0.88, 1.12, len(levels))).astype(np.float32)[tissue]
    if modality == "mr":
        image *= np.exp(ndimage.zoom(rng.normal(0, 0.2, (3, 3, 3)), np.divide(image.shape, 3), order=1))
    image = ndimage.gaussian_filter(upsample_in_plane(image), (1.3, 1.3, 0.6)) + noise * rng.standard_normal(
        SHAPE, np.float32
    )
    return (np.abs(image) if modality == "mr" else image).astype(np.int16)


def upsample_in_plane(values: np.ndarray) -> np.ndarray:
    """Upsample (X, Y, Z) `values` by `COARSE`, with nearest-neighbour interpolation."""
    return values.repeat(COARSE[0], axis=0).repeat(COARSE[1], axis=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("labels", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    for case_number, heart in enumerate(select_hearts(options.labels, 20), 1001):
        rng = np.random.default_rng(case_number)
        tissue, labels = render_chest(heart, rng)
        for modality in INTENSITIES:
            stem = options.out / f"{modality}_train" / f"{modality}_train_{case_number}"
            phantoms.save_array(Path(f"{stem}_image.nii.gz"), render_image(tissue, modality, rng), tuple(SPACING))
            phantoms.save_array(Path(f"{stem}_label.nii.gz"), upsample_in_plane(labels), tuple(SPACING))
