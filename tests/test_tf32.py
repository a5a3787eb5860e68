"""No float32 reference runs in TF32, whichever of PyTorch's two sets of switches asked for it."""

from unittest import mock

import pytest
import torch
from torch import nn

import halfwise as hw
from halfwise._compat.torch_precision import true_float32
from halfwise.diagnosis import _rerun

BACKENDS = torch.backends
SWITCHES = BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn, BACKENDS.mkldnn.matmul
SEEN = []


def precisions():
    return [switch.fp32_precision for switch in SWITCHES]


@torch.library.custom_op("halfwise_tests::note_precisions", mutates_args=())
def note(x: torch.Tensor) -> torch.Tensor:
    if x.dtype == torch.float32:
        SEEN.append(precisions())
    return x.clone()


note.register_fake(torch.empty_like)
note.register_autograd(lambda ctx, grad: grad)


class Net(nn.Linear):
    def forward(self, x):
        return super().forward(note(x))


@pytest.fixture(params=["fp32_precision", "allow_tf32", "medium"])
def tf32(request):
    was_allowed = BACKENDS.cudnn.allow_tf32
    if request.param == "fp32_precision":
        BACKENDS.cuda.matmul.fp32_precision = BACKENDS.cudnn.conv.fp32_precision = "tf32"
    elif request.param == "allow_tf32":
        BACKENDS.cuda.matmul.allow_tf32 = BACKENDS.cudnn.allow_tf32 = True
    else:
        torch.set_float32_matmul_precision("medium")
    before = precisions()
    SEEN.clear()
    yield request.param
    after = precisions()
    torch.set_float32_matmul_precision("highest")
    BACKENDS.cudnn.allow_tf32 = was_allowed
    BACKENDS.cuda.matmul.fp32_precision = BACKENDS.mkldnn.matmul.fp32_precision = "none"
    assert after == before


def audit(model, x):
    """It repeats no custom op, so this looks as each rerun ends."""

    def results(*args, original=_rerun.results):
        SEEN.append(precisions())
        return original(*args)

    x = x.half()
    with mock.patch.object(_rerun, "results", results), hw.audit():
        x @ x.T


TOOLS = {
    "convert": lambda model, x: hw.convert(model, [(x,)], policy="float16", progress=False),
    "tune": lambda model, x: hw.tune(model, [(x,)], tolerance=0.1, progress=False),
    "audit": audit,
    "check_consistency": lambda model, x: hw.testing.check_consistency(note, (x,)),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_the_reference_is_true_float32(tf32, tool):
    TOOLS[tool](Net(8, 4), torch.randn(3, 8))
    assert SEEN
    assert {precision for each in SEEN for precision in each} == {"ieee"}


def test_code_inside_can_read_the_older_switches(tf32):
    with true_float32():
        assert not BACKENDS.cuda.matmul.allow_tf32
        with BACKENDS.cudnn.flags(enabled=False):  # Speech models do this around their loss.
            pass
    if tf32 != "fp32_precision":
        assert torch.get_float32_matmul_precision() == tf32.replace("allow_tf32", "high")
