"""cuBLAS's switches are off while any thread works under a policy, and the user's otherwise."""

import threading

import pytest
import torch
from torch import nn

import halfwise as hw

MATMUL = torch.backends.cuda.matmul
OFF, DEFAULT = (False, False), (True, True)


def switches():
    return (
        MATMUL.allow_fp16_reduced_precision_reduction,
        MATMUL.allow_bf16_reduced_precision_reduction,
    )


SEEN = []


@torch.library.custom_op("halfwise_tests::look", mutates_args=())
def look(x: torch.Tensor) -> torch.Tensor:
    SEEN.append(switches())
    return x.clone()


look.register_fake(torch.empty_like)
look.register_autograd(lambda ctx, grad: look(grad))


class Net(nn.Linear):
    def forward(self, x):
        return super().forward(look(x))


@pytest.fixture
def x():
    SEEN.clear()
    assert switches() == DEFAULT
    yield torch.ones(2, 4, requires_grad=True)
    assert switches() == DEFAULT


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("how", ["block", "model", "optimizer"])
def test_forward_and_backward(x, how, compiled):
    model, backward = Net(4, 4), torch.Tensor.backward
    if how != "block":
        model, optimizer = hw.prepare(model, torch.optim.SGD(model.parameters()), policy="bfloat16")
        backward = optimizer.backward if how == "optimizer" else backward

    def loss_of(x):
        return model(x).sum()

    run = hw.autocast("bfloat16")(loss_of) if how == "block" else loss_of
    loss = (torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run)(x)
    assert switches() == DEFAULT
    backward(loss)
    assert SEEN == [OFF, OFF]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_backward_pass_that_raises(x, checkpointed):
    def fail(_):
        raise KeyError

    def block(x):
        y = x * 2
        if y.requires_grad:
            y.register_hook(fail)
        return y * 2

    with hw.autocast("bfloat16"):
        y = (
            torch.utils.checkpoint.checkpoint(block, x, use_reentrant=True)
            if checkpointed
            else block(x)
        )
    with pytest.raises(KeyError):
        y.sum().backward()


def test_the_last_thread_to_leave_gives_the_setting_back(x):
    has_entered, may_leave = threading.Event(), threading.Event()

    def work():
        with hw.autocast("float16"):
            has_entered.set()
            may_leave.wait(60)

    thread = threading.Thread(target=work)
    with hw.autocast("bfloat16"):
        thread.start()
        has_entered.wait(60)
    between = switches()
    may_leave.set()
    thread.join()
    assert between == OFF


def test_the_users_own_settings_come_back(x):
    MATMUL.allow_bf16_reduced_precision_reduction = (False, False)
    MATMUL.allow_fp16_accumulation = True
    try:
        with hw.autocast("float16"):
            assert (switches(), MATMUL.allow_fp16_accumulation) == (OFF, False)
        assert (switches(), MATMUL.allow_fp16_accumulation) == ((True, False), True)
        assert not MATMUL.allow_bf16_reduced_precision_reduction_split_k
    finally:
        MATMUL.allow_bf16_reduced_precision_reduction = True
        MATMUL.allow_fp16_accumulation = False


@pytest.mark.filterwarnings("ignore:accumulate='native'")
def test_native_sums_leave_them_alone(x):
    with hw.autocast(hw.Policy("bfloat16", accumulate="native")):
        loss = Net(4, 4)(x).sum()
        with hw.autocast("bfloat16"):
            look(x)
    loss.backward()
    assert SEEN == [DEFAULT, OFF, DEFAULT]
