"""PyTorch's float16 gradient compression, which the frameworks can turn on."""

from halfwise._errors import warn


def warn_of_float16_hook(instead: str) -> None:
    """Say that the hook, which `GradScaler` would have given scaled gradients, gets true ones."""
    warn(
        "PyTorch's float16 communication hook gets true gradients from halfwise, not scaled ones, "
        f"and turns those under 3e-8 into zeros. {instead}"
    )
