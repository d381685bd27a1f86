"""Which files belong to one examination. The values read here identify patients, and are never written."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sshnn_components.grouping import group_by
from sshnn_components.io.image_frame import AttributeGetter
from sshnn_components.io.stack import Stack

SecondaryIdentity = tuple[Any, ...]

#: Anonymisers blank or unify some of these, so any one that differs separates two examinations.
_IDENTITY_KEYWORDS = ("PatientID", "PatientName", "PatientBirthDate", "StudyDate", "StudyInstanceUID")
#: Anonymisers often keep these. They can change during an examination, so they never split a stack.
_SECONDARY_KEYWORDS = ("PatientSex", "PatientAge", "PatientWeight", "PatientSize")
_TRAILING_DELIMITERS = re.compile(r"[\^= ]+$|[\^ ]+(?==)")  # they are optional in a person's name (PS3.5 6.2.1)


def read_identity(get_value: AttributeGetter) -> tuple[str, ...]:
    """Return a key that is equal for all files of one examination, from the attributes that `get_value` returns."""
    return tuple(_TRAILING_DELIMITERS.sub("", str(get_value(keyword) or "")) for keyword in _IDENTITY_KEYWORDS)


def read_secondary_identity(get_value: AttributeGetter) -> SecondaryIdentity:
    """Return the attributes from `get_value` that can distinguish patients whose `read_identity` keys are equal."""
    return str(get_value("StudyTime") or "")[:4], *map(get_value, _SECONDARY_KEYWORDS)


def get_common_directory(paths: Iterable[Path]) -> Path:
    """Return the deepest directory that contains all the files at `paths`."""
    return Path(os.path.commonpath(list({os.path.dirname(path) for path in paths})))


def split_by_patient(stacks: Sequence[Stack], identities: Mapping[Path, SecondaryIdentity]) -> list[list[Stack]]:
    """Split `stacks`, which have one identity key, by subdirectory wherever headers show different examinations.

    Args:
        stacks: at least one.
        identities: the secondary identity of each directory that has one.
    """
    directories = {stack: get_common_directory(stack.files) for stack in stacks}
    prefix_length = len(Path(os.path.commonpath(list(directories.values()))).parts)
    subdirectories = group_by(stacks, lambda stack: directories[stack].parts[prefix_length : prefix_length + 1])
    if len(subdirectories) == 1:
        return subdirectories

    def are_incompatible(first: Stack, second: Stack) -> bool:
        values = zip(*(identities.get(stack.files[0].parent, ()) for stack in (first, second)), strict=False)
        reuses_number = first.series_number == second.series_number > 0 and first.series.uid != second.series.uid
        return reuses_number or any(all(pair) and pair[0] != pair[1] for pair in values)

    patients: list[list[Stack]] = []
    for group in (group for part in subdirectories for group in split_by_patient(part, identities)):
        for patient in patients:
            if not any(are_incompatible(first, second) for first in patient for second in group):
                patient += group
                break
        else:
            patients.append(group)
    return patients
