"""The kernels for CUDA tensors. Triton is imported when they are first needed.

The callers have checked the arguments. Nothing here makes the host wait for the device.
"""

from halfwise.kernels._triton.support import describe, kernels_for, kernels_on, locator

__all__ = ["describe", "kernels_for", "kernels_on", "locator"]
