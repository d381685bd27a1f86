"""Removing patients' names and the digests of private scans from a model's provenance, for sharing."""

from collections.abc import Iterable

from sshnn_components.bundle.installation import list_shipped_bundles
from sshnn_components.datasets.provenance import WITHHELD, Provenance, format_placeholder

_SPLITS = ("train", "validation")


def read_public_digests() -> set[str]:
    """Return the voxel digests of the published scans that the shipped models have seen."""
    return {digest for root in list_shipped_bundles() for digest in Provenance.read_from_bundle(root).scans}


class Anonymiser:
    """Replaces the names in the `provenance` of a run of this `fold` by placeholders."""

    def __init__(self, provenance: Provenance, fold: int | None) -> None:
        self.provenance, public_digests = provenance, read_public_digests()
        self.public_scans = {digest: use for digest, use in provenance.scans.items() if digest in public_digests}
        placeholders = [format_placeholder(name, split) for name in ("ACDC", "CAMUS") for split in _SPLITS]
        self._placeholders = {placeholder: placeholder for placeholder in placeholders}
        # ACDC is recognised by file names, which private scans can have too. CAMUS is recognised by its split's lists.
        labelled = {digest for digest, use in provenance.scans.items() if use != "unlabelled"}
        is_published = provenance.data_set == "CAMUS" or (provenance.data_set == "ACDC" and labelled <= public_digests)
        if is_published and fold is None:
            for split in _SPLITS:
                placeholder = format_placeholder(provenance.data_set, split)
                self._placeholders |= dict.fromkeys(provenance.patients[split], placeholder)

    def anonymise_names(self, patients: Iterable[str]) -> list[str]:
        """Return the placeholders of `patients`: a published split, or `WITHHELD`."""
        return sorted({self._placeholders.get(patient, WITHHELD) for patient in patients})

    def anonymise_provenance(self) -> Provenance:
        """Return the provenance without names, and without private digests, which would reveal that a scan was used."""
        provenance = self.provenance
        trained_on = self.anonymise_names(provenance.trained_on if provenance != Provenance() else [WITHHELD])
        validated_on = self.anonymise_names(provenance.validated_on)
        is_complete = self.public_scans == provenance.scans
        matched_by_name = provenance.matched_by_name if is_complete else provenance.trained_on + provenance.validated_on
        return Provenance(
            modality=provenance.modality,
            trained_on=trained_on,
            validated_on=validated_on,
            scans=self.public_scans,
            matched_by_name=[name for name in self.anonymise_names(matched_by_name) if name != WITHHELD],
        )
