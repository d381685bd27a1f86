"""Processing several scans concurrently."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

_MAX_WORKER_COUNT = 4  # each holds a few copies of a scan


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> Generator[Result]:
    """Yield `function(item)` for each of `items`, in order.

    Torch's threads are divided among the workers, so that one scan's I/O overlaps another's forward passes.
    """
    thread_count = torch.get_num_threads()
    worker_count = max(1, min(thread_count, len(items), _MAX_WORKER_COUNT))
    pool = ThreadPoolExecutor(worker_count, initializer=torch.set_num_threads, initargs=(thread_count // worker_count,))
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)
