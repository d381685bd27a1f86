"""Settings that make a search fast and reproducible."""

from sshnn_components.networks.operations import OPERATION_SETS

WIDE_OPERATIONS = OPERATION_SETS["wide"]
TINY_SEARCH = {
    "grid::size": 64,
    "network_def::filters": 4,
    "network_def::num_blocks": 2,
    "batches::labelled_batch_size": 2,
}
#: Measured times differ from run to run.
FIXED_TIMES = {
    "train::trainer::time_cost::seconds": {name: 1 + rank for rank, name in enumerate(["rest", *WIDE_OPERATIONS[1:]])}
}
