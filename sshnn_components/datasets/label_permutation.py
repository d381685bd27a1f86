"""Detecting labels that use a model's label values for other structures."""

import numpy as np

from sshnn_components.anatomy import Anatomy
from sshnn_components.errors import InputError

_MIN_PERMUTED_DICE = 0.6


def detect_label_permutation(confusion: np.ndarray) -> dict[int, int]:
    """Map each annotated class that coincides with another predicted class to that class.

    `confusion` is (C, C), with annotated classes as rows. The overlap must be most of both classes, which a thinly
    contoured wall and the predicted cavity never reach.
    """
    best_matches = {row: 1 + int(confusion[row, 1:].argmax()) for row in range(1, len(confusion))}
    return {
        row: column
        for row, column in best_matches.items()
        if column != row and confusion[row, column] > max(confusion[row].sum(), confusion[:, column].sum()) / 2
    }


def refuse_label_permutation(confusion: np.ndarray, anatomy: Anatomy) -> None:
    """Raise, with the `structures` setting to use, if `confusion` shows that the label values are permuted."""
    permutation = detect_label_permutation(confusion)
    annotated = [row for row in range(1, len(confusion)) if confusion[row].any()]
    # A weak model also confuses structures, but not one-to-one and with a high Dice.
    has_high_dice = all(
        2 * confusion[row, column] > _MIN_PERMUTED_DICE * (confusion[row].sum() + confusion[:, column].sum())
        for row, column in permutation.items()
    )
    if permutation and has_high_dice and len({permutation.get(row, row) for row in annotated}) == len(annotated):
        mapping = {anatomy.names[permutation.get(row, row) - 1]: anatomy.structures[row - 1].value for row in annotated}
        conflicts = (
            f"{anatomy.structures[row - 1].value} is its {anatomy.names[column - 1]}"
            for row, column in permutation.items()
        )
        raise InputError(
            f"The labels' values are not the model's: judging by its predictions, their {', and '.join(conflicts)}. "
            f'Name them with --structures "{mapping}"'
        )
