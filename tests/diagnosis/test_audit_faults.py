"""The audit names the op that was planted, and its fix clears the finding."""

import ast

import pytest
import torch
from planted import BF16, F16, FAULTS, FIXED, Wrapped, mlp
from torch import nn

import halfwise as hw


def audited(run, *args, **options):
    torch.manual_seed(0)
    with hw.audit(**options) as report:
        run(*args)
    assert not any("could not be checked" in note for note in report.notes)
    return report.findings


@pytest.mark.parametrize("name", FAULTS)
def test_the_first_finding_is_the_planted_op_and_its_fix_clears_it(name):
    fault = FAULTS[name]
    first, *_ = audited(fault.run)
    assert (first.kind, first.phase) == (fault.kind, fault.phase)
    assert fault.op in first.op
    assert fault.module in (None, first.module)
    assert "planted.py:" in first.source
    assert fault.line in (None, int(first.source.rpartition(":")[2]))
    assert ast.parse(first.fix).body
    assert (first.policy is None) == fault.is_in_code
    assert not audited(fault.run, FIXED if fault.is_in_code else first.policy, first)


@pytest.mark.parametrize(
    "name", ["large_weights", "norm_that_gives_zeros", "a_nan_in_the_batch", "embedding_gradient"]
)
def test_echoes_are_not_findings(name):
    assert len(audited(FAULTS[name].run)) == 1


def test_an_overflow_has_its_true_magnitude_and_is_merged_over_steps():
    model, x = mlp(), 200 * torch.randn(8, 16)
    model[2].weight.data *= 3000
    exact = model.double()[:3](x.double()).abs().max().item()
    model.half()
    with hw.audit(model) as report, torch.inference_mode():
        for scale in 1e-3, 1, 1:
            model((x * scale).half())
    (finding,) = report.findings
    assert finding.value == pytest.approx(exact, rel=0.01)
    assert (finding.module, finding.count, finding.first_step) == ("2", 2, 2)


def test_the_fix_runs_as_pasted():
    model, x = mlp(), 200 * torch.randn(8, 16)
    model[2].weight.data *= 3000
    exact = model(x)
    with hw.audit(model) as report, torch.autocast("cpu", F16):
        assert not model(x).isfinite().all()
    names = {"hw": hw, "model": model}
    exec(report.findings[0].fix, names)
    assert (names["model"](x) - exact).norm() < 2e-3 * exact.norm()


def test_a_fix_covers_the_next_overflow_and_keeps_the_rules_in_force():
    layers = [layer for _ in range(3) for layer in (nn.Linear(16, 16), nn.LayerNorm(16))]
    model, x = nn.Sequential(*layers), torch.randn(8, 16)
    for index in 0, 4:
        model[index].weight.data *= 1e5
    policy = hw.Policy("float16", ops={"gelu": "float32"})
    (finding,) = audited(hw.prepare(model, policy=policy), x)
    assert finding.policy == policy.replace(modules={"0": "float32", "4": "float32"})
    assert not audited(hw.prepare(model, policy=finding.policy), x)


def test_underflow_has_a_share_for_each_layer():
    (finding,) = audited(FAULTS["gradients_with_no_loss_scale"].run)
    assert {"0", "2", "4"} <= set(finding.layers)
    assert finding.value == max(finding.layers.values()) > 0.3
    assert f"loss_scale={finding.scale:.0f}" in finding.fix


def test_damage_is_followed_through_our_own_kernels():
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Softmax(-1), nn.Linear(32, 4))
    model[0].weight.data *= 1000
    model, optimizer = hw.prepare(model, torch.optim.AdamW(model.parameters()), policy="float16")
    with hw.audit(model) as report:
        optimizer.backward(model(300 * torch.randn(8, 16)).sum())
    (finding,) = report.findings
    assert (finding.kind, finding.module) == ("overflow", "0")
    assert finding.op.startswith("linear")
    assert not any("could not be checked" in note for note in report.notes)


def test_an_overflow_inside_our_own_kernel():
    table = torch.zeros(2, 4, dtype=F16, requires_grad=True)
    with hw.audit() as report:
        rows = hw.functional.embedding(torch.zeros(1000, dtype=torch.long), table)
        rows.backward(torch.full_like(rows, 100))
    (finding,) = report.findings
    assert (finding.kind, finding.phase, finding.value) == ("overflow", "backward", 100_000)
    assert finding.op.startswith("embedding")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_forward_is_one_finding(reentrant):
    def square(_, h):
        return h * h

    model = nn.Sequential(nn.Linear(4, 4), Wrapped(square)).half().requires_grad_(False)
    x = torch.full((2, 4), 3000.0, dtype=F16, requires_grad=True)
    with hw.audit(model) as report:
        torch.utils.checkpoint.checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert [(f.op, f.phase, f.module) for f in report.findings] == [("mul", "forward", "1")]


def test_an_update_by_hand():
    model = nn.Sequential(nn.Linear(8, 8)).bfloat16()
    with hw.audit(model) as report:
        model(torch.randn(4, 8, dtype=BF16)).sum().backward()
        for weight in model.parameters():
            weight.data -= 1e-6 * weight.grad
    assert [(f.kind, f.phase, f.module) for f in report.findings] == [("small update", "step", "0")]


def test_a_weight_that_half_could_not_hold():
    model = mlp()
    model[2].weight.data[0, 0] = 1e6
    model.half()
    with hw.audit(model) as report:
        model(torch.randn(8, 16, dtype=F16))
    (finding,) = report.findings
    assert (finding.kind, finding.module) == ("overflow", "2")
    assert "2.weight" in finding.message


def test_a_mismatch_in_forward_is_a_finding_only_if_it_ends_the_run():
    x = torch.ones(2, 2)
    with hw.audit() as report, pytest.raises(RuntimeError):
        x @ x.half()
    assert not report.findings
    with pytest.raises(RuntimeError), hw.audit() as report:
        x @ x.half()
    assert [finding.kind for finding in report.findings] == ["dtype mismatch"]


def test_a_forecast_from_float32():
    model, x = mlp(), 200 * torch.randn(8, 16)
    assert not audited(model, x, target="float16")
    model[2].weight.data *= 3000
    (finding,) = audited(model, x, target="fp16")
    assert (finding.kind, finding.module) == ("overflow", "2")
    assert finding.value == pytest.approx(model[:3](x).abs().max().item())
    assert not audited(model, x, target=BF16)
    assert not audited(model, x)


def test_a_forecast_of_underflow_positions_and_a_whole_cast():
    model, x = mlp(), torch.randn(64, 16)
    (finding,) = audited(lambda: (model(x).mean() * 1e-4).backward(), target=F16)
    assert (finding.kind, finding.phase) == ("underflow", "backward")
    assert not audited(lambda: (model(x).mean() * 1e-4 * finding.scale).backward(), target=F16)

    (finding,) = audited(lambda: torch.arange(4096.0)[:, None] @ torch.rand(1, 8), target=BF16)
    assert "769 of 4,096" in finding.message

    (finding,) = audited(lambda: x / (400 * x).pow(2).mean(1, keepdim=True).sqrt(), target=F16)
    assert (finding.op, finding.kind) == ("pow", "overflow")
    assert "cast whole" in finding.message
