"""From a scan to its mask: MONAI transforms and an inferer, and the `Segmenter` that runs them."""

from sshnn_components.inference.inferer import HeartInferer
from sshnn_components.inference.postprocessing import ToFileGridd, ToLabelValuesd
from sshnn_components.inference.preprocessing import LoadScand, ToWorkingGridd
from sshnn_components.inference.segmenter import Segmenter

__all__ = ["HeartInferer", "LoadScand", "Segmenter", "ToFileGridd", "ToLabelValuesd", "ToWorkingGridd"]
