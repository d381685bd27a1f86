"""Label shapes, and partial labels in which some structures were not annotated."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MASKED_LOGIT = -1e4


def convert_to_class_indices(labels: Tensor, logits: Tensor) -> Tensor:
    """Return (N, [1,] *spatial) `labels` of any dtype as (N, *spatial) int64, for (N, C, *spatial) `logits`."""
    return (labels[:, 0] if labels.ndim == logits.ndim else labels).long()


def marginalize_unannotated_logits(
    logits: Tensor, label: Tensor, unannotated_classes: Sequence[tuple[int, ...]], ignore_mask: Tensor | None = None
) -> Tensor:
    """Return `logits` with unannotated classes merged into class 0 by log-sum-exp, for use with any loss.

    Args:
        logits: (N, C, *spatial).
        label: (N, 1, *spatial). Classes are merged where it is 0.
        unannotated_classes: each sample's unannotated class indices.
        ignore_mask: (N, 1, *spatial) mask. Where it is true all classes are merged, so those pixels have no gradient.
    """
    if ignore_mask is None and not any(unannotated_classes):
        return logits
    is_merged = torch.tensor(
        [
            [class_index in class_indices for class_index in range(logits.shape[1])]
            for class_indices in unannotated_classes
        ]
    )
    is_merged = is_merged.to(logits.device, non_blocking=True).view(*is_merged.shape, *[1] * (logits.ndim - 2))
    is_merged = is_merged & (label == 0)
    is_merged = is_merged if ignore_mask is None else is_merged | ignore_mask
    merged_logits = logits[:, 1:].masked_fill(~is_merged[:, 1:], _MASKED_LOGIT)
    background = torch.cat([logits[:, :1], merged_logits], dim=1).logsumexp(dim=1, keepdim=True)
    return torch.cat([background, logits[:, 1:].masked_fill(is_merged[:, 1:], _MASKED_LOGIT)], dim=1)
