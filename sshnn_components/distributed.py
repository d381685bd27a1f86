"""Collective operations under `torchrun`. In a single process they have no effect."""

import atexit
import os
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
from torch import Tensor
from torch import distributed as dist

_TIMEOUT = timedelta(days=2)  # of a collective operation. Listing or segmenting a biobank takes hours.


def initialize_process_group() -> None:
    """Join `torchrun`'s process group, and select this rank's GPU. WORLD_SIZE alone doesn't imply `torchrun`."""
    if "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1 and get_world_size() == 1:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        # Python objects go through Gloo, so that exchanging them never waits for a GPU.
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, timeout=_TIMEOUT)
        atexit.register(dist.destroy_process_group)


def get_world_size() -> int:
    """Return the number of processes."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    """Return this process's rank, from 0."""
    return dist.get_rank() if get_world_size() > 1 else 0


def is_rank_zero() -> bool:
    """Return whether this is the process that writes files and logs."""
    return get_rank() == 0


def broadcast_from_rank_zero[Result](value: Result) -> Result:
    """Return rank 0's `value` on every rank."""
    values = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def average_across_ranks(tensors: Sequence[Tensor]) -> None:
    """Average floating-point `tensors` of one device across the ranks, in place, with one all-reduce."""
    if get_world_size() > 1:
        flat = torch.cat([tensor.flatten() for tensor in tensors]) / get_world_size()
        dist.all_reduce(flat)
        for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))


def map_across_ranks[Item, Result](function: Callable[[Sequence[Item]], Result], items: Sequence[Item]) -> list[Result]:
    """Call `function` on this rank's contiguous shard of `items`, and return all ranks' results in rank order."""
    world_size, rank = get_world_size(), get_rank()
    return gather_from_all_ranks(
        function(items[rank * len(items) // world_size : (rank + 1) * len(items) // world_size])
    )


def gather_from_all_ranks[Result](value: Result) -> list[Result]:
    """Return every rank's `value`, in rank order, on every rank."""
    values = [value] * get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
