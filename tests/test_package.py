"""What the package shows to the outside."""

import subprocess
import sys

import pytest

import halfwise as hw

PUBLIC = {
    hw: """
        Cast Policy PrecisionError PrecisionWarning audit autocast compare convert distributed
        functional integrations prepare testing tune unprepare
    """,
    hw.conversion: "Conversion convert",
    hw.diagnosis: "Comparison Finding Report Row audit compare tune",
    hw.distributed: "Reducer all_reduce init reduce_hook",
    hw.functional: """
        batch_norm cross_entropy embedding group_norm instance_norm layer_norm linear_cross_entropy
        linear_log_probs log_softmax norm rms_norm softmax take
    """,
    hw.policy: "Policy When",
    hw.testing: "check_backward check_consistency check_double_backward",
    hw.training: """
        LossScale PreparedOptimizer PreparedScheduler Step float32_state_dict prepare unprepare
    """,
}


@pytest.mark.parametrize("module", PUBLIC, ids=lambda module: module.__name__)
def test_public_names(module):
    assert sorted(module.__all__) == PUBLIC[module].split()
    assert all(getattr(module, name).__doc__ for name in module.__all__)


UNPATCHED = """
import sys
import torch
from torch import nn

def contents():
    places = [torch, torch.Tensor, torch.autograd, torch.autograd.Function, nn.functional]
    places += [nn.Module, nn.Linear, torch.optim.AdamW, torch.utils.checkpoint]
    found = {(str(p), k): v for p in places for k, v in vars(p).items() if callable(v)}
    hooks = [v for k, v in vars(nn.modules.module).items() if k.startswith("_global_")]
    return found, [len(h or ()) for h in hooks], torch._C._len_torch_function_stack()

model = nn.Linear(2, 2)
optimizer = torch.optim.AdamW(model.parameters())
before, random = contents(), torch.get_rng_state()

import halfwise as hw

model, optimizer = hw.prepare(model, optimizer, policy=hw.Policy(weights="stochastic"))
optimizer.backward(model(torch.ones(2)).sum())
optimizer.step()
after = contents()
assert all(after[0][key] is value for key, value in before[0].items())
assert after[1:] == before[1:] and not torch.is_autocast_enabled("cpu")
assert torch.equal(random, torch.get_rng_state())
assert not {"pydantic", "rich"} & {*sys.modules}  # They are slow to import.
"""


def test_nothing_in_torch_is_patched():
    done = subprocess.run([sys.executable, "-c", UNPATCHED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
