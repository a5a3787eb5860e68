"""Reading tensors' forms, which the checks of a repeated call rest on."""

import pytest
import torch
from torch import nn

import halfwise as hw
from halfwise import kernels

pytestmark = pytest.mark.skipif(kernels.survey([])[0] is None, reason="It needs the binary.")


def test_addresses_and_forms():
    x = torch.zeros(4, 6)
    form, addresses = kernels.survey([x[1:], None, nn.Parameter(x)])
    assert addresses == [x[1:].data_ptr(), 0, x.data_ptr()]
    assert form == kernels.survey([torch.ones(3, 6), None, torch.ones(4, 6)])[0]
    others = x, x.t(), x.view(6, 4), x[:, ::2], x.half(), x.bfloat16(), x.int(), x[0, 0], None
    assert len({kernels.survey([other])[0] for other in others}) == len(others)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_tensors_that_a_kernel_cannot_read():
    x = torch.ones(2, 2)
    for odd in [
        *(x.to_sparse(), x.to_mkldnn(), x.to("meta"), x[:0], torch._neg_view(x), 3),
        *(x.as_subclass(type("Other", (torch.Tensor,), {})), torch.nested.nested_tensor([x])),
        torch._efficientzerotensor(2),
    ]:
        assert kernels.survey([x, odd]) == (None, None)
    torch.vmap(lambda row: x.fill_(kernels.survey([row])[0] is None) + row)(torch.ones(3, 2))
    assert x.all()


def test_an_address_may_be_written():
    x = torch.ones(4)
    lazy = torch._lazy_clone(x)
    assert kernels.survey([x])[1] != [lazy.data_ptr()]


def test_a_plan_notices_what_changes_under_it():
    def run(is_planned):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model, optimizer = hw.prepare(model, torch.optim.Adam(model.parameters()))
        weight = model[0].weight
        for change in [
            *[lambda: None] * 2,
            lambda: setattr(weight, "data", weight.data * 2),
            lambda: setattr(weight, "grad", weight.grad.t().contiguous().t()),
            lambda: setattr(model[1].bias, "grad", None),
            lambda: optimizer.state[weight].update(exp_avg=torch.ones(4, 4).double()),
            lambda: optimizer.state.pop(weight),
            lambda: optimizer.param_groups[0]["params"].reverse(),
            lambda: None,
        ]:
            optimizer.zero_grad()
            optimizer.backward(model(torch.randn(2, 4)).sum())
            change()
            if not is_planned:
                optimizer._stepper.plans.clear()
            optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)
