"""Every Triton kernel. Each returns None or False, having changed nothing, if it cannot run."""

from halfwise.kernels._triton.cross_entropy import cross_entropy_backward, cross_entropy_forward
from halfwise.kernels._triton.launch import INTERPRETED, VERSION, probe
from halfwise.kernels._triton.norms import norms
from halfwise.kernels._triton.take import take_backward
from halfwise.kernels._triton.update import adam, sgd

__all__ = [
    "INTERPRETED",
    "VERSION",
    "adam",
    "cross_entropy_backward",
    "cross_entropy_forward",
    "norms",
    "probe",
    "sgd",
    "take_backward",
]
