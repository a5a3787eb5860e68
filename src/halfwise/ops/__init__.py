"""Ops on half tensors that sum in float32 and round once, with their derivatives."""
