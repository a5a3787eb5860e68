"""Pickled schedulers from 0.1.0, which wrapped each in a `PreparedScheduler`."""

from typing import Any


def unwrap_scheduler(wrapper: Any, state: dict[str, Any]) -> Any:
    """Turn a wrapper that is being unpickled into its scheduler. Return its prepared optimizer."""
    scheduler, optimizer = state["_scheduler"], state["optimizer"]
    wrapper.__class__ = type(scheduler)
    vars(wrapper).update(vars(scheduler), optimizer=optimizer)
    return optimizer
