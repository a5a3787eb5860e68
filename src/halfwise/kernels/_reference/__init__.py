"""Each kernel in PyTorch ops, for any device. The callers have checked the arguments.

Nothing here makes the host wait for a device, or uses an op that `torch.autocast` would narrow.
"""
