"""Results that are finite but wrong: the audit names the op, and its fix gives float64's values."""

import copy

import pytest
import torch
import torch.nn.functional as F
from planted import BF16, F16, Wrapped, mlp
from torch import nn

import halfwise as hw


def audited(run, *args):
    with hw.audit() as report:
        run(*args)
    assert not report.notes or "could not be checked" not in str(report.notes)
    return report.findings


def shifted(offset, width=16):
    layer = nn.Linear(width, width)
    layer.bias.data += offset
    return layer


def norm(_, h):
    variance = (h * h).mean(-1, keepdim=True) - h.mean(-1, keepdim=True) ** 2
    return h / (variance.clamp(min=0) + 0.01).sqrt()


def one_narrow_column(_, h):
    h = h * torch.tensor([0.25] + [16] * 15, dtype=h.dtype) + 4 * (torch.arange(16) == 0)
    variance = h.square().mean(0) - h.mean(0).square()
    return (variance.abs() + 1e-3).rsqrt()


def codebook(distances, nearest=lambda d: d.argmin(1)):
    def quantise(module, z):
        return module.codes[nearest(distances(z, module.codes))]

    return [Wrapped(quantise, codes=1.2 + 0.06 * torch.randn(32, 16))], 1.2 + 0.06 * torch.randn(
        64, 16
    )


def expanded(z, e):
    return z.pow(2).sum(1, keepdim=True) + e.pow(2).sum(1) - 2 * z @ e.T


def fused(z, e):
    return torch.addmm(z.pow(2).sum(1, keepdim=True) + e.pow(2).sum(1), z, e.T, alpha=-2)


def in_place(z, e):
    return (-2 * z @ e.T).add_(e.pow(2).sum(1)).add_(z.pow(2).sum(1, keepdim=True))


def confident(loss, last=nn.Sigmoid, spread=6):
    labels = torch.rand(64, 16).round()
    return [shifted(0), last(), Wrapped(loss, y=labels)], spread * data()


def router(choose):
    return [shifted(8), Wrapped(lambda _, h: choose(h).double())], 0.1 * torch.randn(64, 16)


def data():
    return torch.randn(64, 16)


# Each gives layers and their input. Then come the finding's kind, op and module.
CASES = {
    "variance": (lambda: ([shifted(8), Wrapped(norm)], data()), "cancellation", "sub", "1"),
    "one variance": (
        lambda: ([shifted(20), Wrapped(lambda _, h: (h * h).mean() - h.mean() ** 2)], data()),
        *("cancellation", "sub", "1"),
    ),
    "a small variance among large": (
        lambda: ([shifted(0), Wrapped(one_narrow_column)], data()),
        *("cancellation", "sub", "1"),
    ),
    "layer norm": (
        lambda: ([shifted(50), nn.LayerNorm(16)], 0.5 * data()),
        *("cancellation", "layer_norm", "1"),
    ),
    "codebook": (lambda: codebook(expanded), "cancellation", "sub", "0"),
    "codebook with min": (
        lambda: codebook(expanded, lambda d: d.min(1)[1]),
        "cancellation",
        "sub",
        "0",
    ),
    "codebook in one product": (lambda: codebook(fused), "cancellation", "addmm", "0"),
    "codebook in place": (lambda: codebook(in_place), "cancellation", "add", "0"),
    "sigmoid and BCE": (
        lambda: confident(lambda m, p: F.binary_cross_entropy(p, m.y)),
        *("saturation", "sigmoid", "1"),
    ),
    "sigmoid and log": (
        lambda: confident(lambda m, p: (m.y * (1 - p + 1e-5).log()).mean()),
        *("saturation", "sigmoid", "1"),
    ),
    "squashed action": (
        lambda: confident(lambda _, a: (1 - a.pow(2) + 1e-5).log().sum(1), nn.Tanh, 4),
        *("saturation", "tanh", "1"),
    ),
    "argmax": (lambda: router(lambda h: h.softmax(-1).argmax(-1)), "changed choice", "argmax", "1"),
    "topk": (lambda: router(lambda h: h.topk(2)[1].sum(1)), "changed choice", "topk", "1"),
    "max": (lambda: router(lambda h: h.max(0).indices), "changed choice", "max", "1"),
    "sort": (lambda: router(lambda h: h.argsort(1)), "changed choice", "sort", "1"),
    "threshold": (lambda: router(lambda h: h > 8), "changed choice", "gt", "1"),
}


def error(got, want):
    return (got.double() - want).norm() / want.norm()


def pasted(fix, **names):
    exec(fix, names := {"hw": hw, "torch": torch, **names})
    return names


@pytest.mark.parametrize("name", CASES)
def test_the_op_is_named_and_the_fix_gives_the_right_values(name):
    torch.manual_seed(0)
    build, *expected = CASES[name]
    layers, x = build()
    model = nn.Sequential(*layers)
    want, half = copy.deepcopy(model).double()(x.double()), torch.autocast("cpu", BF16)(model)
    assert 0.03 < error(half(x), want) < torch.inf
    (finding,) = audited(half, x)
    assert [finding.kind, finding.op, finding.module] == expected
    fixed = pasted(finding.fix, model=model)["model"]
    assert error(fixed(x), want) < 5e-3
    assert not audited(fixed, x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["variance", "layer norm", "sigmoid and log", "argmax"])
def test_a_model_that_is_cast_whole_or_follows_its_inputs(name, mode):
    torch.manual_seed(0)
    layers, x = CASES[name][0]()
    model = nn.Sequential(*layers)
    follows = dict.fromkeys(["mul", "mean", "pow", "sigmoid", "softmax"], "follow")
    prepared = hw.prepare(
        copy.deepcopy(model), policy=hw.Policy(ops=follows, modules={"0": "half"})
    )
    for each in model.bfloat16(), prepared:
        with mode():
            (finding,) = audited(each, x.bfloat16())
            assert finding.kind == CASES[name][1]
        assert not audited(hw.prepare(each, policy=finding.policy), x.bfloat16())


def test_a_negative_variance_is_blamed_on_its_subtraction():
    h = (30 + 0.3 * data()).half()

    def spread():
        return ((h * h).mean(1) - h.mean(1) ** 2).sqrt()

    assert spread().isnan().any()
    (finding,) = audited(spread)
    assert (finding.kind, finding.op) == ("cancellation", "sub")
    with hw.autocast(finding.policy):
        assert error(spread(), h.double().std(1, correction=0)) < 5e-3


def test_a_probability_that_becomes_zero():
    scores = (8 * data()).half()

    def surprise():
        return (scores.softmax(-1).float() + 1e-30).log().mean()

    (finding,) = audited(surprise)
    assert (finding.kind, finding.op) == ("saturation", "softmax")
    with hw.autocast(finding.policy):
        assert error(surprise(), scores.double().log_softmax(-1).mean()) < 5e-3


def test_a_cast_that_the_user_wrote_is_the_fix():
    scores = 8 + 0.05 * data()
    (finding,) = audited(lambda: scores.bfloat16().argmax(1))
    changed = (scores.bfloat16().argmax(1) != scores.argmax(1)).sum().item()
    assert f"{changed} of 64" in finding.message
    assert finding.value == changed / 64
    assert "x.float()" in finding.fix
    assert not audited(lambda: scores.float().argmax(1))


def test_one_choice_that_changed_is_a_finding():
    scores = torch.tensor([0.125, 0.1259765625, 0.0, 0.0], dtype=BF16)
    (finding,) = audited(lambda: scores.softmax(-1).argmax())
    with hw.autocast(finding.policy):
        assert scores.softmax(-1).argmax() == 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm = shifted(8), Wrapped(norm)

    def forward(self, x):
        return self.norm(self.up(x)).log() / 4 - 0.6 + x


def test_a_fault_in_every_layer_is_one_finding_with_one_fix(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential()
    model.blocks = nn.Sequential(*(Block() for _ in range(6)))
    x = data()
    with hw.audit(model) as report, torch.autocast("cpu", BF16):
        model(x)
        assert report.findings == report.findings
    (finding,) = report.findings
    assert [finding.module, *finding.also_in] == [f"blocks.{i}.norm" for i in range(6)]
    assert finding.count == 6
    assert finding.policy.modules == {"blocks.*.norm": "float32", "blocks.*.up": "float32"}
    assert "and 5 more, from blocks.1.norm to blocks.5.norm" in str(report)
    assert "5 more modules" in report._repr_html_()
    report.save(tmp_path / "audit.json")
    assert hw.diagnosis.Report.load(tmp_path / "audit.json").findings == [finding]
    assert not audited(hw.prepare(model, policy=finding.policy), x)


def test_other_kinds_are_grouped_too():
    heads, x = nn.ModuleList(nn.Linear(16, 4) for _ in range(3)), 1e3 * data()
    for head in heads:
        head.weight.data *= 300
    with hw.audit(heads) as report, torch.autocast("cpu", F16):
        for head in heads:
            head(x)
    (finding,) = report.findings
    assert (finding.kind, finding.module, finding.also_in) == ("overflow", "0", ("1", "2"))
    assert set(finding.policy.modules) == {"0", "1", "2"}


def straight_through(h):
    return h + ((h * 64).round() / 64 - h).detach()


HARMLESS = {
    "a two-pass variance": lambda h: (h - h.mean(1, keepdim=True)).square().mean(1).rsqrt(),
    "a variance about zero": lambda h: (h * h).mean(1) - h.mean(1) ** 2,
    "a softmax by hand": lambda h: (h - h.amax(1, keepdim=True)).exp().sum(1).log(),
    "a straight-through estimator": straight_through,
    "a critic's loss": lambda h: h.mean() - (h.flip(0) * 1.01).mean(),
    "a gate": lambda h: (1 - (h + 6).sigmoid()) * h + h,
    "a confident, right prediction": lambda h: (h + 9).sigmoid().log().mean(),
    "moderate probabilities": lambda h: (1 - h.sigmoid() + 1e-6).log().mean(),
    "a router": lambda h: h.softmax(-1).topk(2).indices,
    "pooling": lambda h: (h + 30).max(0).values,
    "a long order": lambda h: h.flatten().argsort(),
    "true ties": lambda h: h.clamp(max=0).topk(3).indices,
}


@pytest.mark.parametrize("name", HARMLESS)
def test_ordinary_rounding_is_no_finding(name, half):
    torch.manual_seed(0)
    model = nn.Sequential(shifted(0), Wrapped(lambda _, h: HARMLESS[name](h)))
    assert not audited(torch.autocast("cpu", half)(model), data())


def test_a_close_fit_and_a_metric_are_no_findings():
    model, x = mlp(), data()
    target = model(x).detach()
    with hw.audit(model) as report, torch.autocast("cpu", BF16):
        (model(x) - target).square().mean().item()
        (model(x).argmax(1) == target.argmax(1)).float().mean().item()
    assert not report.findings


@pytest.mark.parametrize("name", ["argmax", "variance"])
def test_a_wide_product_is_not_taken_for_a_cancellation(name):
    torch.manual_seed(0)
    layers, x = CASES[name][0]()
    model = nn.Sequential(*layers)
    layers[0].bfloat16().float()  # Its operands are exact, so a wide result is too.
    policy = hw.Policy(modules={"0": "wide"})
    assert not audited(hw.prepare(model, policy=policy), x.bfloat16())


def test_a_fix_keeps_the_choice_of_outputs():
    layers, x = CASES["argmax"][0]()
    model = hw.prepare(nn.Sequential(*layers), policy=hw.Policy(outputs="half"))
    (finding,) = audited(model, x)
    assert finding.policy.outputs == "half"


def test_a_router_outside_any_module():
    torch.manual_seed(0)
    scores = (0.03 * torch.randn(512, 16)).bfloat16()
    (finding,) = audited(lambda: scores.softmax(-1).topk(2))
    assert 0.03 < finding.value < 0.1
