"""Converting trained models to mixed precision: one planner, for `torch.export` and ONNX."""

from halfwise.conversion._convert import convert
from halfwise.conversion._example_files import read_example_file as read_example_file
from halfwise.conversion._examples import (
    Example as Example,
    checked_file as checked_file,
    listed as listed,
)
from halfwise.conversion._result import Conversion

__all__ = ["Conversion", "convert"]
