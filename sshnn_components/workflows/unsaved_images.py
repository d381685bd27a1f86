"""One patient's images that were passed in memory, as the scans of one case."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from sshnn_components.discovery.catalogue import Catalogue
from sshnn_components.discovery.scan_record import ScanRecord, parse_tags, parse_view
from sshnn_components.errors import InputError, prefix_errors
from sshnn_components.files import digest_values
from sshnn_components.io import write_nifti
from sshnn_components.io.in_memory import ConvertedImage, convert_to_scan
from sshnn_components.outputs.scan_files import digest_voxels

_CASE_NAME = "array"  # also the key of a single image


@dataclass(frozen=True)
class UnsavedImages:
    """The `images` by their keys: "array" for a single one, and otherwise tags such as "ED" or "4CH_ES"."""

    images: dict[str, ConvertedImage]

    @classmethod
    def convert_images(cls, images: Any, spacing: Sequence[float] | None, has_slices: bool) -> Self:
        """Convert one image, or a mapping of tags to images. The other arguments are those of `convert_to_scan`."""
        if not isinstance(images, Mapping):
            with prefix_errors("the array"):
                return cls({_CASE_NAME: convert_to_scan(images, spacing, has_slices)})
        tags = {_parse_key(key) for key in images}
        if not images or len(tags) < len(images) or (None, None) in tags:
            raise InputError(
                "the keys of scans must each be another phase (ED, ES), view (2CH, 4CH) or both (4CH_ED), "
                f"got {list(images)}."
            )
        converted = {}
        for key, image in images.items():
            with prefix_errors(f"scans[{key!r}]"):
                converted[key] = convert_to_scan(image, spacing, has_slices)
        return cls(converted)

    def build_catalogue(self) -> Catalogue:
        """Return a record for each image, named by its key. No record's source exists."""
        records = []
        for key in self.images:
            view, phase = _parse_key(key)
            records.append(ScanRecord(Path(key), key, _CASE_NAME, _CASE_NAME, view, phase, is_tagged=key != _CASE_NAME))
        return Catalogue(records)

    def write_images(self, directory: Path) -> Catalogue:
        """Write the images into `directory`, under names that depend on their voxels, and return their records."""
        digests = sorted(digest_voxels(image.scan) for image in self.images.values())
        case_name = f"{_CASE_NAME}_{(digests[0] if len(digests) == 1 else digest_values(digests))[:8]}"
        records = []
        for record in self.build_catalogue().scans:
            name, scan = "_".join(filter(None, (case_name, record.view, record.phase))), self.images[record.name].scan
            write_nifti(path := directory / f"{name}.nii.gz", scan.array, scan)
            records.append(replace(record, source=path, name=name, patient=case_name, case=case_name))
        return Catalogue(records)


def _parse_key(key: object) -> tuple[str | None, str | None]:
    """Return the view and the phase in `key`. Both are None if it has any other text."""
    stem, tags = parse_tags(str(key))
    return (None, None) if stem else (parse_view(tags.get("view", "")), tags.get("phase"))
