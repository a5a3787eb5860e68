"""Converting trained models to mixed precision: one planner, for `torch.export` and ONNX."""

from halfwise.conversion._convert import convert
from halfwise.conversion._result import Conversion

__all__ = ["Conversion", "convert"]
