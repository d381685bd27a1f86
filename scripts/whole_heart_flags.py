"""Score a whole-heart model on scans unlike its training data, and list their flags.

    python -m scripts.whole_heart_flags DATA

DATA holds hvsmr/, hvsmr_labels/, acdc/ and camus/. The scans are the HVSMR cases that did not train the model, cine
stacks, echo frames, and the adult hearts of `render_hearts` as MR and CT, whole and cropped. The adult hearts have the
shapes of the pretraining set. The exit status is 1 if a scan other than HVSMR's is unflagged and under 0.7 Dice.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np

from scripts import render_hearts
from scripts.commands import BUNDLES
from sshnn_components.datasets.provenance import Provenance
from sshnn_components.discovery.pairing import discover_labelled_scans
from sshnn_components.errors import InputError
from sshnn_components.masks import compute_bounding_box
from sshnn_components.metrics.overlap import compute_mean_dice
from sshnn_components.workflows import load_bundle
from sshnn_components.workflows.api import Model

MIN_DICE = 0.7
_CROP_MARGIN_VOXELS = 8


class LabelledScan(NamedTuple):
    """An `image` or its path, and its `classes` with HVSMR's label values, or None if no mask of it is right."""

    title: str
    image: nib.Nifti1Image | Path
    classes: np.ndarray | None = None


def list_held_out_scans(directory: Path, model: Model) -> Iterator[LabelledScan]:
    """Yield the scans in `directory` that `model` was not trained on."""
    records = discover_labelled_scans(directory).scans
    uses = Provenance.read_from_bundle(model.root).identify_patients(records)
    for record in records:
        if uses.get(record.patient, "validation") == "validation":
            yield LabelledScan(
                f"HVSMR {record.patient}", record.source, np.asarray(nib.load(record.label_path).dataobj)
            )


def render_adult_scans(label_directory: Path, heart_count: int) -> Iterator[LabelledScan]:
    """Yield cropped scans of `heart_count` hearts, and whole chests of the first. The classes lack the venae cavae."""
    affine = np.diag([*render_hearts.SPACING * (-1, -1, 1), 1])
    classes_by_value = np.zeros(render_hearts.VALUES.max() + 1, np.uint8)
    classes_by_value[render_hearts.VALUES[:7]] = range(7)
    for index, heart in enumerate(render_hearts.select_hearts(label_directory, heart_count)):
        rng = np.random.default_rng(index)
        tissue, labels = render_hearts.render_chest(heart, rng)
        classes = render_hearts.upsample_in_plane(classes_by_value[labels])
        boxes = {"cropped": compute_bounding_box(classes > 0, margin=_CROP_MARGIN_VOXELS)}
        if index == 0:
            boxes["whole chest"] = ()
        for modality in render_hearts.INTENSITIES:
            image = render_hearts.render_image(tissue, modality, rng)
            for name, box in boxes.items():
                title = f"Adult {index}, {modality.upper()}, {name}"
                yield LabelledScan(title, nib.Nifti1Image(image[box], affine), classes[box])


def list_other_scans(data_directory: Path, count: int) -> Iterator[LabelledScan]:
    """Yield `count` short-axis stacks and `count` echo frames."""
    for pattern in ("acdc/**/patient*_frame01.nii.gz", "camus/**/patient*_4CH_ED.nii.gz"):
        yield from (LabelledScan(path.name, path) for path in sorted(data_directory.glob(pattern))[:count])


def check_scan(model: Model, scan: LabelledScan) -> bool:
    """Print the Dice and the flags of `scan`, and return whether it is right, flagged or rejected."""
    try:
        result = model.segment(scan.image)
    except InputError as error:
        print(f"{scan.title}: rejected: {error}")
        return True
    dice = 0.0 if scan.classes is None else compute_mean_dice(result.mask, scan.classes, int(scan.classes.max()) + 1)
    (row,) = result.measurements
    score = "" if scan.classes is None else f"Dice {dice:.3f}, "
    print(f"{scan.title}: {score}uncertainty {row['uncertainty']}, flags: {row['flag_codes'] or 'none'}", flush=True)
    return bool(row["flag_codes"]) or dice >= MIN_DICE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--bundle", type=Path, default=BUNDLES / "mmwhs_ssl")
    parser.add_argument("--count", type=int, default=3, help="of adult hearts, of cine stacks and of echo frames")
    options = parser.parse_args()
    model = load_bundle(options.bundle)
    for scan in list_held_out_scans(options.data / "hvsmr", model):
        check_scan(model, scan)
    groups = (
        list_other_scans(options.data, options.count),
        render_adult_scans(options.data / "hvsmr_labels", options.count),
    )
    if failures := [scan.title for group in groups for scan in group if not check_scan(model, scan)]:
        parser.exit(1, f"Wrong and unflagged: {'; '.join(failures)}\n")
