"""How long a model may run on one example. A loop in a file need never end."""

# A model with a loop gets a fixed time, and more for each MB of its weights and its example.
_SECONDS, _SECONDS_PER_MB = 15.0, 2.0
# Any other model ends by itself, though it may have been built to take years.
_SECONDS_WITHOUT_A_LOOP = 600.0


class TookTooLong(ValueError):
    """One run of a model passed its time limit."""

    def __init__(self, seconds: float) -> None:
        super().__init__(
            f"The model was stopped after {round(seconds, 1):g} s on one example: it may never "
            "end. If it needs longer, raise time_limit (--time-limit)."
        )


def seconds_allowed(asked: float | None, has_loop: bool, size: int) -> float:
    """Return the limit for a model and an example that take `size` bytes together."""
    start = _SECONDS if has_loop else _SECONDS_WITHOUT_A_LOOP
    return asked or start + _SECONDS_PER_MB * size / 1e6
