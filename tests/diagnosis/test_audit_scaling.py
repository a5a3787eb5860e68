"""Code that does not allow for a loss scale, and fixes in the words of each framework."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from frameworks import language_model, quiet_lightning, trainer_for
from planted import BF16, F16, Wrapped
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfwise as hw

SCALE = 1024.0


def function(backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.stored = torch.full_like(x, 0.01)
            return x.clone()

    Custom.backward = staticmethod(backward)
    return Custom.apply


def step(apply=None, scaler="amp", between=None, hook=None, **options):
    """Return the audit's findings, and the gradient that the optimizer got."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), Wrapped(lambda _, h: apply(h) if apply else h))
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1, **options), torch.randn(8, 4)
    amp = torch.amp.GradScaler("cpu", init_scale=SCALE, enabled=scaler == "amp")
    if hook:
        model[0].weight.register_hook(hook)
    if isinstance(scaler, hw.Policy):
        scale = SCALE if scaler.dtype == F16 else None
        model, optimizer = hw.prepare(model, optimizer, policy=scaler, loss_scale=scale)
    with hw.audit(model) as report:
        with torch.autocast("cpu", F16, enabled=scaler == "amp"):
            loss = model(x).float().square().mean()
        optimizer.backward(loss) if isinstance(scaler, hw.Policy) else amp.scale(loss).backward()
        if between:
            between(list(model.parameters()), amp, optimizer)
        amp.step(optimizer)
        amp.update()
    assert "could not be checked" not in str(report.notes)
    return report.findings, model[0].weight.grad


def is_near(got, want):
    return (got - want).norm() < 0.02 * want.norm()


IGNORING = {
    "stored": lambda ctx, _: ctx.stored,
    "computed": lambda ctx, grad: (ctx.stored / len(ctx.stored)).to(grad.dtype),
    "shaped like it": lambda ctx, grad: torch.ones_like(grad) * ctx.stored,
    "added": lambda ctx, grad: grad + 10 * ctx.stored,
    "normalised": lambda ctx, grad: grad / grad.norm(),
    "clamped": lambda ctx, grad: grad.clamp(-1, 1),
}


@pytest.mark.parametrize("scaler", ["amp", hw.Policy(F16)], ids=["amp", "halfwise"])
@pytest.mark.parametrize("name", IGNORING)
def test_a_backward_that_ignores_the_scale(name, scaler):
    apply = function(IGNORING[name])
    (quiet, want), ((finding,), got) = step(apply, None), step(apply, scaler)
    assert not quiet
    assert not is_near(got, want)
    assert (finding.kind, finding.op, finding.module) == ("ignored loss scale", "Custom", "1")
    assert "1,024" in finding.message
    if finding.policy:
        found, got = step(apply, finding.policy)
    else:
        exec(finding.fix, names := {"stored": torch.tensor(0.01)})
        apply = function(names["backward"])
        (found, got), want = step(apply, scaler), step(apply, None)[1]
    assert not found
    assert is_near(got, want)


def test_such_a_backward_inside_a_reentrant_checkpoint():
    apply = function(IGNORING["stored"])
    (finding,), _ = step(lambda h: checkpoint(lambda h: apply(h) * 2, h, use_reentrant=True))
    assert finding.kind == "ignored loss scale"


def by_a_foreign_kernel(target, grad):
    ctypes.memmove(target.data_ptr(), grad.data_ptr(), grad.nbytes)
    return target * 1


SOUND = {
    "reversed": lambda ctx, grad: -0.5 * grad,
    "passed on": lambda ctx, grad: grad,
    "masked": lambda ctx, grad: grad.clone().masked_fill_(grad < 0, 0),
    "scattered": lambda ctx, grad: torch.zeros_like(grad).index_add_(0, torch.arange(8), grad),
    "blocked": lambda ctx, grad: torch.zeros_like(ctx.stored),
    "through Python": lambda ctx, grad: ctx.stored * grad.sum().item(),
    "through NumPy": lambda ctx, grad: torch.from_numpy(grad.clone().numpy() * 2) * 1,
    "a kernel's new buffer": lambda ctx, grad: by_a_foreign_kernel(
        torch.zeros_like(grad), grad.clone()
    ),
    "a kernel's saved buffer": lambda ctx, grad: by_a_foreign_kernel(ctx.stored, grad),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_backward_that_passes_the_scale_on(name):
    assert not step(function(SOUND[name]))[0]


def by_hand(weights, number=lambda norm: norm):
    norm = number(sum(weight.grad.square().sum() for weight in weights).sqrt())
    for weight in weights if norm > 0.1 else ():
        weight.grad *= 0.1 / norm


def replaced(weights):
    for weight in weights:
        weight.grad = weight.grad.clamp(-0.05, 0.05)


CLIPS = {
    "norm": lambda weights: nn.utils.clip_grad_norm_(weights, 0.1),
    "each norm": lambda weights: nn.utils.clip_grad_norm_(weights, 0.1, foreach=False),
    "value": lambda weights: nn.utils.clip_grad_value_(weights, 0.05),
    "by hand": by_hand,
    "in Python": lambda weights: by_hand(weights, float),
    "replaced": replaced,
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", CLIPS)
def test_clipping_before_unscaling(name, fused):
    def clip(weights, scaler, optimizer, fix=""):
        exec(fix, {"scaler": scaler, "optimizer": optimizer})
        CLIPS[name](weights)

    (_, want), ((finding,), got) = step(None, None, clip), step(between=clip, fused=fused)
    assert (finding.kind, finding.phase) == ("scaled clipping", "step")
    assert finding.source.startswith(__file__)
    assert finding.value > 0.99
    assert not is_near(got, want)
    found, got = step(between=lambda *args: clip(*args, finding.fix), fused=fused)
    assert not found
    assert is_near(got, want)
    assert not step(None, hw.Policy(F16), clip)[0]


def test_clipping_in_a_hook():
    def hook(grad):
        return grad.clamp(-0.05, 0.05)

    (finding,), _ = step(hook=hook)
    assert (finding.kind, finding.module) == ("scaled clipping", "0")
    found, got = step(None, finding.policy, hook=hook)
    assert not found
    assert is_near(got, step(None, None, hook=hook)[1])


def test_other_work_on_scaled_gradients_is_no_clipping():
    def average(weights, *_):
        nn.utils.get_total_norm([weight.grad for weight in weights]).item()
        for weight in weights:
            weight.grad.mul_(1 / 3).div_(torch.tensor(70.0))

    def allow_for_it(weights, scaler, _):
        nn.utils.clip_grad_norm_(weights, 0.1 * scaler.get_scale())

    for between in average, allow_for_it:
        assert not step(between=between)[0]


def saturating():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid())
    return model, 12 * torch.randn(32, 8), torch.rand(32, 8).round()


def only_finding(run):
    with hw.audit() as report:
        run()
    assert len(report.findings) <= 1
    return next(iter(report.findings), None)


def test_a_user_of_torch_amp_is_told_what_the_fix_replaces():
    model, x, y = saturating()
    with torch.autocast("cpu", BF16):
        assert (
            "place of torch.autocast"
            in only_finding(lambda: F.binary_cross_entropy(model(x), y)).fix
        )
    model.bfloat16()
    assert (
        "torch.autocast"
        not in only_finding(lambda: F.binary_cross_entropy(model(x.bfloat16()).float(), y)).fix
    )


@pytest.fixture
def new_accelerator(tmp_path, monkeypatch):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    def make(**options):
        AcceleratorState._reset_state(True)
        return Accelerator(cpu=True, **options)

    monkeypatch.chdir(tmp_path)
    AcceleratorState._reset_state(True)
    yield make
    AcceleratorState._reset_state(True)


def test_fixes_for_accelerate(new_accelerator):
    def run(accelerator, clip=""):
        model, x, y = saturating()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        accelerator.backward(F.binary_cross_entropy(model(x / 12 if clip else x), y) * 10)
        exec(clip, {"accelerator": accelerator, "model": model, "max_norm": 0.1, "nn": nn})
        optimizer.step()

    fix = only_finding(lambda: run(new_accelerator(mixed_precision="bf16"))).fix
    assert "place of mixed_precision=" in fix
    exec(fix, {"hw": hw, "accelerator": (accelerator := new_accelerator())})
    assert not only_finding(lambda: run(accelerator))

    def scaled():  # Accelerate makes a scaler only for a GPU.
        accelerator = new_accelerator()
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=SCALE)
        accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"
        return accelerator

    fix = only_finding(
        lambda: run(scaled(), "nn.utils.clip_grad_norm_(model.parameters(), 0.1)")
    ).fix
    assert not only_finding(lambda: run(scaled(), fix))


def test_fixes_for_the_transformers_trainer(new_accelerator):
    def trainer(**options):
        model = language_model()
        model.transformer.h[0].mlp = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16))
        model.transformer.h[0].mlp[0].bias.data += 200
        return trainer_for(None, model, max_steps=1, gradient_accumulation_steps=1, **options)

    finding = only_finding(trainer(bf16=True).train)
    assert "prepare_trainer(trainer" in finding.fix
    assert "hw.prepare(" not in finding.fix
    new_accelerator()
    exec(finding.fix, {"hw": hw, "trainer": (fixed := trainer())})
    assert not only_finding(fixed.train)


@pytest.mark.filterwarnings("ignore")
def test_fixes_for_lightning(new_accelerator):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.x, self.y = saturating()

        def training_step(self, _):
            return F.binary_cross_entropy(self.net(self.x), self.y)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(trainer, module):
        return only_finding(lambda: trainer.fit(module, [0]))

    fix = fit(quiet_lightning(None, precision="bf16-mixed"), Module()).fix
    assert "place of precision=" in fix
    exec(fix, names := {"hw": hw, "lightning": lightning})
    names["trainer"].fit_loop.max_epochs = 1
    assert not fit(names["trainer"], Module())

    def clipping(**methods):
        methods["training_step"] = lambda self, _: self.net(self.x / 12).float().mean()
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=SCALE))
        trainer = lightning.Trainer(plugins=plugin, accelerator="cpu", fast_dev_run=True)
        return fit(trainer, type("Clipped", (Module,), methods)())

    fix = clipping(on_after_backward=lambda self: CLIPS["norm"](self.parameters())).fix
    exec(fix, names := {"torch": torch, "max_norm": 0.1})
    assert not clipping(on_before_optimizer_step=names["on_before_optimizer_step"])


def test_a_closure_is_forward_code_and_its_steps_are_counted():
    model, x, y = saturating()
    optimizer = torch.optim.SGD(model.bfloat16().parameters(), 1.0)

    def closure():
        F.binary_cross_entropy(model(x.bfloat16()).float(), y).backward()

    with hw.audit() as report:
        optimizer.step(closure)
        optimizer.step(closure=closure)
    assert (report.findings[0].kind, report.findings[0].count) == ("saturation", 2)
    assert "2 steps" in str(report)
