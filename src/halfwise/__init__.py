"""Mixed precision for PyTorch: faster than torch.autocast, as right as float32."""

from halfwise._errors import PrecisionError, PrecisionWarning

__all__ = ["PrecisionError", "PrecisionWarning"]
