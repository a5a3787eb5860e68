"""What each family's `gpu.py` needs. Those, and Triton, are imported when first needed.

A kernel that cannot run returns None or False, having changed nothing.
"""

from halfwise.kernels._triton.support import describe, kernels_for, kernels_on, locator

__all__ = ["describe", "kernels_for", "kernels_on", "locator"]
