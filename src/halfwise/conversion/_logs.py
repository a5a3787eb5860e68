"""Keeping other libraries' logs from the user, who gets one error that names the cause."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def muted(name: str) -> Iterator[None]:
    """Silence one logger, and those under it."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
