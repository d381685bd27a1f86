"""The pretraining set of `mmwhs_ssl`: children's whole-heart MR volumes, rendered from label maps without images.

    python -m scripts.render_pretraining HVSMR_LABELS OUT

OUT gets images/, labels/, dataset.csv, and a dataset.json with HVSMR's eight labels. The first label map is the
validation patient. The blood pool has one intensity, so that only shape and position distinguish the structures.
"""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional as F

from sshnn_components.files import write_json, write_text

NAMES = ("background", "LV", "RV", "LA", "RA", "aorta", "pulmonary artery", "SVC", "IVC")
LV, RV, LA, RA = 1, 2, 3, 4
SPACING_MM, RENDERING_COUNT = 1.5, 8
BLOOD_VOLUME_RANGE_ML = (55, 170)
_SUPERSAMPLING = 2  # the blood pool is sampled on a grid this many times finer, for partial volumes


def sample_noise(shape: tuple[int, ...], wavelength_voxels: float, rng: np.random.Generator) -> np.ndarray:
    """Return smooth noise of `shape`, with unit variance and independent values `wavelength_voxels` apart."""
    knots = rng.standard_normal([round(size / wavelength_voxels) + 2 for size in shape], np.float32)
    noise = F.interpolate(torch.from_numpy(knots)[None, None], shape, mode="trilinear")[0, 0].numpy()
    return noise / noise.std()


def smooth_mask(mask: np.ndarray, sigma_voxels: float) -> np.ndarray:
    return ndimage.gaussian_filter(mask.astype(np.float32), sigma_voxels, truncate=3)


def resample_heart(
    source_classes: np.ndarray, source_spacing: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Scale a label map to a child's size. Returns its classes and each voxel's blood fraction, at `SPACING_MM`."""
    source_ml = np.count_nonzero(source_classes) * source_spacing.prod() / 1000
    scale = (rng.uniform(*BLOOD_VOLUME_RANGE_ML) / source_ml) ** (1 / 3) * np.exp(rng.normal(0, 0.06, 3))
    shape = np.round(source_classes.shape * source_spacing * scale / SPACING_MM).astype(int).tolist()
    source = torch.from_numpy(source_classes)[None, None]
    fine = F.interpolate(source, [size * _SUPERSAMPLING for size in shape], mode="nearest-exact")
    blood = F.avg_pool3d((fine > 0).float(), _SUPERSAMPLING)
    return F.interpolate(source, shape, mode="nearest-exact")[0, 0].numpy(), blood[0, 0].numpy()


def add_septal_defects(classes: np.ndarray, blood: np.ndarray, rng: np.random.Generator) -> None:
    """Randomly open the septa, in place. HVSMR labels a common atrium, which has no septum, as the LA."""
    for left, right, has_no_septum in ((LV, RV, False), (LA, RA, rng.random() < 0.12)):
        left_density, right_density = (smooth_mask(classes == index, 1.6) for index in (left, right))
        is_defect = (np.minimum(left_density, right_density) > 0.1) & (classes == 0)
        if not has_no_septum:
            is_defect &= sample_noise(classes.shape, 12, rng) > rng.uniform(0, 3)
        classes[is_defect] = np.where(left_density > right_density, left, right)[is_defect]
        blood[ndimage.binary_dilation(is_defect) & (classes > 0)] = 1
        if has_no_septum:
            classes[classes == right] = left


def render_background(classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the intensities of the tissues around the blood pool of (R, A, S) `classes`. Blood's intensity is 1."""
    shape, uniform = classes.shape, rng.uniform
    right, anterior, superior = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij", sparse=True)
    coarse, medium, fine = (sample_noise(shape, wavelength, rng) for wavelength in (14, 6, 2.5))
    muscle, heart_density = uniform(0.15, 0.65), smooth_mask(classes > 0, 3)
    tissue = muscle * uniform(0.6, 1.2) * np.exp(uniform(0.1, 0.45) * medium + uniform(0.05, 0.3) * fine)

    is_mediastinum = np.abs(right) + 0.12 * coarse < uniform(0.05, 0.45)
    is_chest_wall = np.abs(anterior) + 0.25 * right**2 + 0.04 * coarse > uniform(0.8, 1.15)
    is_tissue = is_mediastinum | is_chest_wall | (heart_density * np.exp(0.6 * coarse) > uniform(0.04, 0.3))
    image = np.where(is_tissue, tissue, uniform(0.02, 0.18) * np.exp(0.25 * fine))
    ventricles = np.isin(classes, (LV, RV))
    diaphragm = np.quantile(np.broadcast_to(superior, shape)[ventricles], 0.02) + uniform(-0.1, 0.1)
    is_liver = superior + 0.15 * (right**2 + anterior**2) + 0.05 * coarse < diaphragm
    image = np.where(is_liver, muscle * uniform(0.8, 1.4) * (1 + 0.06 * fine), image)
    is_fluid_or_fat = is_tissue & (sample_noise(shape, 6, rng) > uniform(1.2, 3))
    image = np.where(is_fluid_or_fat, uniform(0.6, 1.3), image)

    # The zero sets of two noise fields intersect in curves, which become unlabelled vessels.
    for wavelength, radius in ((18, uniform(0.12, 0.3)), (8, uniform(0.1, 0.3))):
        distance = np.hypot(sample_noise(shape, wavelength, rng), sample_noise(shape, wavelength, rng))
        image += (uniform(0.7, 1.05) - image) * np.clip(3 * (1 - distance / radius), 0, 1)

    ventricle_density = smooth_mask(classes == LV, 2.2) + uniform(0.3, 1) * smooth_mask(classes == RV, 1.8)
    is_myocardium = ventricle_density > uniform(0.06, 0.22)
    is_vessel_wall = (smooth_mask(classes > 0, 0.8) > 0.1) & (medium < uniform(0.5, 2.5))
    image = np.where(is_vessel_wall, np.minimum(image, muscle * uniform(0.7, 1.3)), image)
    return np.where(is_myocardium, muscle * (1 + 0.08 * fine), image)


def render_image(classes: np.ndarray, blood: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a uint8 MR image of `classes`, whose voxels have the fractions `blood` of blood."""
    shape, uniform = classes.shape, rng.uniform
    class_intensities = np.exp(rng.normal(0, uniform(0, 0.08), len(NAMES)))
    pool = smooth_mask(class_intensities[classes], 1.5) * (1 + uniform(0.01, 0.07) * sample_noise(shape, 4, rng))
    ventricle_density = smooth_mask(np.isin(classes, (LV, RV)), 1.5) * (smooth_mask(classes > 0, 1.5) < 0.9)
    trabeculae = (ventricle_density > 0.4) * np.clip(sample_noise(shape, 1.7, rng), 0, 1.5)
    blood = blood * (1 - uniform(0, 0.45) * trabeculae)
    image = blood * pool + (1 - blood) * render_background(classes, rng)
    image *= np.exp(uniform(0.02, 0.15) * sample_noise(shape, 30, rng))
    image = ndimage.gaussian_filter(image, uniform(0.2, 0.65, 3))
    image = np.hypot(image + (sigma := uniform(0.01, 0.06)) * rng.standard_normal(shape), sigma)
    return (255 * np.clip(image / np.quantile(image, 0.999), 0, 1)).astype(np.uint8)


def write_pretraining_set(label_directory: Path, output_directory: Path) -> None:
    """Write `RENDERING_COUNT` images and labels of each label map in `label_directory`."""
    affine, rows = np.diag([SPACING_MM] * 3 + [1]), ["image,label,patient,split\n"]
    for map_index, path in enumerate(sorted(label_directory.glob("*.nii.gz"))):
        source, split = nib.as_closest_canonical(nib.load(path)), "train" if map_index else "validation"
        source_classes = np.ascontiguousarray(source.dataobj, np.uint8)
        for rendering_index in range(RENDERING_COUNT):
            rng = np.random.default_rng([map_index, rendering_index])
            classes, blood = resample_heart(source_classes, np.array(source.header.get_zooms()), rng)
            add_septal_defects(classes, blood, rng)
            name = f"rendered{map_index:02}_{rendering_index}.nii.gz"
            for kind, values in (("images", render_image(classes, blood, rng)), ("labels", classes)):
                (output_directory / kind).mkdir(parents=True, exist_ok=True)
                nib.save(nib.Nifti1Image(values, affine), output_directory / kind / name)
            rows.append(f"images/{name},labels/{name},rendered{map_index:02},{split}\n")
    write_json(output_directory / "dataset.json", {"labels": dict(enumerate(NAMES))})
    write_text(output_directory / "dataset.csv", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("labels", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    write_pretraining_set(options.labels, options.out)
