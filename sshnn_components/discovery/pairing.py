"""Matching label files to images by name."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path, PurePosixPath

from sshnn_components.discovery.catalogue import Catalogue, SeriesSelector
from sshnn_components.discovery.csv_list import read_list
from sshnn_components.discovery.dataset_json import read_dataset_json
from sshnn_components.discovery.list_rows import find_list
from sshnn_components.discovery.scan_record import LABEL_SUFFIX
from sshnn_components.discovery.scans import LABEL_DIRECTORY, discover_scans
from sshnn_components.errors import replace_surrogates

_CAMUS_SEQUENCE = re.compile(r"(?i)patient\d{4}_[24]CH_(half_)?sequence")


def discover_labelled_scans(root: Path, series_selector: SeriesSelector | None = None) -> Catalogue:
    """Return the scans of the CSV list or directory `root`, each with its label file if it has one.

    `series_selector` selects the series of each examination. With None, all are used.
    """
    if list_path := find_list(root):
        return read_list(list_path, series_selector, with_labels=True)
    catalogue = discover_scans(root, series_selector)
    skipped_names = _split_joined_scans(catalogue)
    dataset_json = read_dataset_json(root)
    declared_images = {label: image for image, label in dataset_json.pairs.items()} if dataset_json else {}
    names_by_file = {scan.source: [scan.name] for scan in catalogue.scans if isinstance(scan.source, Path)}
    names_by_key, names_by_stem = defaultdict(list), defaultdict(list)
    for scan in catalogue.scans:
        key = _get_pairing_key(scan.name)
        names_by_key[key].append(scan.name)
        names_by_stem[key[1]].append(scan.name)

    labels: dict[str, Path] = {}
    prediction_count, errors = 0, []
    for path, name in catalogue.labels.items():
        *directories, stem = PurePosixPath(name).parts
        if stem.endswith("_seg") and not any(directory.lower().startswith("labels") for directory in directories):
            prediction_count += 1  # a model's output is a label only once the user has moved it into labels/
            continue
        if stem.endswith("_image") and not LABEL_SUFFIX.search(stem):
            continue
        key = _get_pairing_key(name)
        image_names = names_by_file.get(declared_images.get(path, path)) or names_by_key.get(key)
        if not image_names and directories and LABEL_DIRECTORY.fullmatch(directories[-1]):
            image_names = names_by_stem.get(key[1])
        if not image_names:
            errors.append(f"{path}: a label with no image of the same name")
        elif len(image_names) > 1:
            errors.append(f"{path}: this label's name fits several images: {', '.join(image_names)}")
        elif labels.setdefault(image_names[0], path) != path:
            errors.append(f"{path}: {image_names[0]} already has the label {labels[image_names[0]]}")
    catalogue.errors += map(replace_surrogates, errors)
    if prediction_count:
        catalogue.notes.append(
            f"Ignored {prediction_count} earlier masks (*_seg). To train on one, move it into labels/."
        )
    # CAMUS has labels for whole sequences too, but its experts annotated only ED and ES.
    catalogue.scans = [
        scan
        if _CAMUS_SEQUENCE.fullmatch(PurePosixPath(scan.name).name)
        else replace(scan, label_path=labels.get(scan.name))
        for scan in catalogue.scans
        if scan.name not in skipped_names or scan.name in labels
    ]
    return catalogue


def find_unpaired_labels(catalogue: Catalogue) -> list[Path]:
    """Return the label files of `catalogue` that match no image's name, and so may be misnamed scans."""
    stems = {_get_pairing_key(scan.name)[1] for scan in (*catalogue.scans, *catalogue.partial_scans.values())}
    return [path for path, name in catalogue.labels.items() if _get_pairing_key(name)[1] not in stems]


def _split_joined_scans(catalogue: Catalogue) -> set[str]:
    """Replace each cine that was joined from NIfTI files by those files, since each has a separate label.

    Files that discovery skipped are added too, and their names are returned.
    """
    partial_scans, scans = dict(catalogue.partial_scans), []
    for scan in catalogue.scans:
        if scan.joined_files:
            scans += [replace(partial_scans.pop(path), patient=scan.patient) for path in scan.joined_files]
        else:
            scans.append(scan)
    catalogue.scans = sorted([*scans, *partial_scans.values()], key=lambda scan: scan.name)
    return {scan.name for scan in partial_scans.values()}


def _get_pairing_key(name: str) -> tuple[str, str]:
    """Return the directory and stem of `name` in the form that is equal for an image and its label."""
    *directories, stem = name.lower().split("/")
    stem = LABEL_SUFFIX.sub("", LABEL_SUFFIX.sub("", stem))  # 3D Slicer saves x_seg as x_seg.seg.nrrd
    directories = [re.sub(r"^(images|labels|masks)(tr|ts|va)?$", r"*\2", directory) for directory in directories]
    return "/".join(directories), re.sub(r"((^|_)(image|0000))+$", "", stem)
