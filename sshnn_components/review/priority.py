"""Priority for requests over background jobs, which compete with them for the interpreter lock."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_MAX_PAUSE_SECONDS = 1  # a request may itself be waiting for a job


class RequestPriority:
    """Background jobs call `wait_for_requests` between cases. They must not hold a case's lock then."""

    def __init__(self) -> None:
        self._condition, self._request_count = threading.Condition(), 0

    @contextmanager
    def track_request(self) -> Iterator[None]:
        """Pause the jobs for the duration of the context."""
        with self._condition:
            self._request_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._request_count -= 1
                self._condition.notify_all()

    def wait_for_requests(self) -> None:
        """Return when no request is being handled."""
        with self._condition:
            self._condition.wait_for(lambda: not self._request_count, _MAX_PAUSE_SECONDS)
