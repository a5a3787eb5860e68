"""A healthy run gives no finding, and the audit does not change it."""

import copy
import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from planted import BF16, F16, mlp
from torch import nn

import halfwise as hw
from halfwise.diagnosis._records import Record, Suspect


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.rnn = nn.Embedding(50, 32), nn.LSTM(32, 32, batch_first=True)
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.conv, self.norm, self.head = nn.Conv1d(32, 32, 3), nn.BatchNorm1d(32), nn.Linear(32, 5)

    def forward(self, ids, recurrent=True):
        h = self.layer(self.table(ids), src_key_padding_mask=ids == 0)
        h = self.rnn(h)[0] if recurrent else h
        return self.head(self.norm(self.conv(h.mT)).relu().mean(2))


def batch(device):
    ids = torch.randint(1, 50, (8, 12), device=device)
    ids[::2, 7:] = 0
    return ids, torch.randint(5, (8,), device=device)


def stock(model, device, dtype, fused=False):
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**20, enabled=dtype == F16)
    for _ in range(7):
        ids, labels = batch(device)
        optimizer.zero_grad()
        with torch.autocast(device, dtype):
            loss = F.cross_entropy(model(ids, recurrent=False), labels)
        scaler.scale(loss).backward()
        if not fused:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()


def ours(model, device, dtype, weights):
    scale = hw.training.LossScale(initial=2.0**20) if dtype == F16 else "auto"
    optimizer, policy = torch.optim.AdamW(model.parameters()), hw.Policy(dtype, weights=weights)
    model, optimizer = hw.prepare(model, optimizer, policy=policy, loss_scale=scale)
    for _ in range(7):
        ids, labels = batch(device)
        optimizer.zero_grad()
        with hw.autocast(policy):
            loss = F.cross_entropy(model(ids), labels)
        optimizer.backward(loss)
        optimizer.step()


def inference(model, device, dtype):
    with torch.inference_mode():
        model.outputs = model.to(dtype).eval()(batch(device)[0])


@pytest.mark.parametrize(
    ("run", "settings"),
    [
        (stock, [BF16]),
        (stock, [F16]),
        (stock, [F16, True]),
        (ours, [F16, "float32"]),
        (ours, [F16, "master"]),
        (ours, [BF16, "master"]),
        (ours, [BF16, "stochastic"]),
        (inference, [F16]),
        (inference, [BF16]),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value),
)
@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_no_finding_and_the_same_bits(run, settings, device):
    plain = Reader().to(device)
    watched, start = copy.deepcopy(plain), plain.head.weight.detach().clone()
    torch.manual_seed(1)
    run(plain, device, *settings)
    stream = torch.rand(3, device=device)
    torch.manual_seed(1)
    with hw.audit(watched) as report:
        run(watched, device, *settings)
    assert not report.findings
    assert not any("could not be checked" in note for note in report.notes)
    assert torch.equal(stream, torch.rand(3, device=device))
    if run is inference:
        assert torch.equal(watched.outputs, plain.outputs)
    else:
        assert not torch.equal(watched.head.weight.float(), start)
        assert (settings[0] == F16) == any("loss scale" in note for note in report.notes)
    if device == "cpu":  # Some of CUDA's kernels do not repeat their own bits.
        torch.testing.assert_close(
            watched.state_dict(), plain.state_dict(), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_autocast_reaches_inside_ops_that_have_no_rule(mode, device):
    x = torch.randn(2, 6, 16, device=device)
    encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).to(device).eval()
    gru, bilinear = nn.GRU(16, 8).to(device), nn.Bilinear(16, 16, 4).to(device)

    def run():
        with mode(), torch.autocast(device, BF16):
            products = torch.einsum("bij,bkj->bik", x, x), torch.inner(x, x), torch.cdist(x, x)
            return encoder(x), gru(x), bilinear(x, x), products

    with hw.audit() as report:
        watched = run()
    torch.testing.assert_close(watched, run(), rtol=0, atol=0)
    assert not report.findings
    assert not report.notes


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_autocast_stays_out_of_ops_whose_caller_has_a_rule(mode, device):
    x = torch.randn(40, 40, device=device)

    def run():
        with mode(), torch.autocast(device, BF16):
            return torch.pinverse(x), torch.linalg.pinv(x), x.pinverse()

    with hw.audit():
        watched = run()
    torch.testing.assert_close(watched, run(), rtol=0, atol=0)


@torch.library.custom_op(
    "tests::listed_backward", mutates_args=(), schema="(Tensor g, Tensor x) -> (Tensor, Tensor[])"
)
def listed_backward(g, x):
    """Like cuDNN's recurrent layers, it returns the weights' gradients in a list."""
    return g.clone(), [(g.float() * x.float()).sum(0).to(g.dtype)]


class Listed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x * weight

    @staticmethod
    def backward(ctx, g):
        return None, *listed_backward(g, *ctx.saved_tensors)[1]


def test_a_scale_that_overflows_a_list_of_gradients_is_no_finding():
    model, x = nn.LayerNorm(4, bias=False), torch.full((64, 4), 8.0).half()
    optimizer, scale = torch.optim.SGD(model.parameters()), hw.training.LossScale(initial=2.0**16)
    model, optimizer = hw.prepare(model, optimizer, policy="float16", loss_scale=scale)
    with hw.audit(model) as report:
        optimizer.backward(Listed.apply(x, model.weight.half()).float().mean())
        optimizer.step()
    assert not report.findings
    assert any("loss scale" in note for note in report.notes)


LOWEST = torch.finfo(torch.float32).min
MASKS = {
    "infinity": lambda s, hide: s.masked_fill(hide, -torch.inf),
    "in place": lambda s, hide: s.clone().masked_fill_(hide, -torch.inf),
    "cast": lambda s, hide: s + (hide * -1e9).to(s.dtype),
    "lowest": lambda s, hide: s + (hide * LOWEST).to(s.dtype),
    "twice": lambda s, hide: s + 2 * (hide.to(s.dtype) * torch.finfo(s.dtype).min),
    "ten thousand": lambda s, hide: s + hide.to(s.dtype) * -1e4,
    "log": lambda s, hide: s + (~hide).to(s.dtype).log(),
    "where": lambda s, hide: torch.where(hide, -torch.inf, s),
    "plus infinity": lambda s, hide: s - torch.zeros_like(s).masked_fill(hide, torch.inf),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("forecast", [False, True], ids=["real", "forecast"])
def test_masks_are_not_findings(name, half, forecast):
    x = (2 * torch.randn(2, 16, 16)).to(torch.float32 if forecast else half).requires_grad_()
    hide = torch.ones(16, 16, dtype=torch.bool).triu(1)
    with hw.audit(target=half if forecast else None) as report:
        scores = MASKS[name](x @ x.mT / 16, hide)
        (scores.softmax(-1) @ x).float().square().sum().backward()
    assert not report.findings


def test_infinities_that_reach_no_result():
    x = torch.tensor([1.0, 2.0, 300.0], dtype=F16)
    with hw.audit() as report:
        (x * x).tanh().sum()
        torch.where(x < 100, x.exp(), 0).sum()
        (x * x)[:2].sum()
        torch.where(x > 1, 1 / (x - 1), 0).sum()
        logits = x + torch.tensor([0, 0, -1e9]).half()
    assert logits.isinf().any()
    assert not report.findings


def test_a_forecast_of_left_padding_with_the_types_own_lowest(half):
    scores, hide = torch.randn(4, 4), torch.ones(4, 4, dtype=torch.bool).triu()
    with hw.audit(target=half) as report:
        (scores + torch.where(hide, torch.finfo(scores.dtype).min, 0.0)).softmax(-1).sum()
    assert not report.findings


def test_small_values_that_harm_nothing():
    x = torch.randn(8, 16, dtype=F16)
    with hw.audit() as report:
        assert not ((x - 25).sigmoid() > 0.5).any()
    assert not report.findings
    with hw.audit(target=F16) as report:
        F.layer_norm(F.layer_norm(x.float(), (16,)), (16,))
    assert not report.findings


def test_other_kinds_of_tensor_pass_through():
    table = nn.Embedding(10, 4, sparse=True)
    with hw.audit() as report:
        table(torch.tensor([1, 2])).sum().backward()
        torch.optim.SparseAdam(table.parameters()).step()
        torch.ones(3, device="meta", dtype=F16) * 2
        torch.empty(0, 3, dtype=F16).sum(0)
        torch.fft.fft(torch.randn(8)).abs()
        torch.func.vmap(torch.func.grad(lambda v: v.square().sum()))(torch.randn(3, 2, dtype=BF16))
        torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged).half() * 2
    assert not report.findings
    assert not report.notes


def test_nothing_is_left_behind_or_piles_up():
    def alive():
        gc.collect()
        return sum(type(thing) in (Record, Suspect) for thing in gc.get_objects())

    model, counts = mlp(), []
    model[2].weight.data *= 3000
    with hw.audit(model) as report, torch.autocast("cpu", F16):
        for step in range(20):
            model(200 * torch.randn(8, 16)).sum().backward()
            model.zero_grad()
            counts += [alive()] if step in (4, 19) else []
    assert counts[1] <= counts[0]
    assert report.findings[0].count == 20
    assert alive() == 0
    assert not nn.modules.module._global_forward_hooks
    assert not torch._C._len_torch_dispatch_stack()


def test_one_audit_does_not_see_the_work_of_another():
    model = hw.prepare(nn.Sequential(mlp(), nn.LayerNorm(4)), policy="float16")
    with hw.audit() as outer, hw.audit() as inner:
        F.cross_entropy(model(torch.randn(8, 16)), torch.randint(4, (8,))).backward()
    assert not outer.findings
    assert not inner.findings
    with hw.audit() as outer, hw.audit() as inner:
        model(1e6 * torch.randn(8, 16))
    assert outer.findings == inner.findings != []


def test_another_thread_is_left_alone():
    model = mlp().half()
    with hw.audit() as report:
        thread = threading.Thread(target=model, args=(torch.full((2, 16), torch.nan, dtype=F16),))
        thread.start()
        thread.join()
    assert not report.findings


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"nn\.Module"):
        hw.audit("model")
    with pytest.raises(ValueError, match="float16 or bfloat16"):
        hw.audit(target="float32")
