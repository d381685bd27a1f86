"""The REST API of MONAI Label 0.8.5 on a review session, for 3D Slicer's plug-in."""

from sshnn_components.review.monai_label.router import create_monai_label_router

__all__ = ["create_monai_label_router"]
