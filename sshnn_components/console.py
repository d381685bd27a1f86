"""Console output of the package's log messages."""

import logging
import sys

from sshnn_components import distributed


class _StdoutHandler(logging.Handler):
    """Writes each message, unformatted, on rank 0. `sys.stdout` is looked up per record, so redirection works."""

    def emit(self, record: logging.LogRecord) -> None:
        if distributed.is_rank_zero():
            sys.stdout.write(self.format(record) + "\n")
            sys.stdout.flush()


_HANDLER = _StdoutHandler()


def configure_logging() -> None:
    """Show the package's messages on stdout, from INFO unless its logger has another level. Idempotent."""
    logger = logging.getLogger("sshnn_components")
    logger.addHandler(_HANDLER)
    logger.setLevel(logger.level or logging.INFO)
