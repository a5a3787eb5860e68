"""The audit names the op that was planted, and its fix clears the finding."""

import ast

import pytest
import torch
from planted import BF16, F16, FAULTS, FIXED, Wrapped, mlp, under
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
    "name",
    [
        "large_weights",
        "norm_that_gives_zeros",
        "a_nan_in_the_batch",
        "embedding_gradient",
        "adam_in_float16",
        "a_probability_that_rounds_to_one",
        "a_layer_that_is_used_many_times",
    ],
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
    policy = hw.Policy("float16", ops={"gelu": "float32"}, outputs="half")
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


@pytest.mark.parametrize("index", [0, 1])
def test_a_bad_weight_is_named_when_it_is_looked_up_or_cast(index):
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))
    model[index].weight.data[0, 0] = torch.nan
    (finding,) = audited(torch.autocast("cpu", BF16)(model), torch.arange(4))
    assert (finding.kind, finding.module) == ("non-finite data", str(index))
    assert f"{index}.weight" in finding.message


def test_a_cast_of_the_model_is_blamed_only_for_what_is_used():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    model[0].register_buffer("unused", torch.full((4,), 1e9))
    model[1].running_var += 1e5
    x = 1000 * torch.randn(8, 4, dtype=F16)
    (finding,) = audited(lambda: model.half()(x))
    assert (finding.op, finding.module) == ("Module.to (to_copy)", "1")
    assert "do not cast it" in finding.fix
    (finding,) = audited(model, x)
    assert "running_var" in finding.message


def test_minus_infinity_in_a_loss_is_no_mask_and_its_gradient_is_an_echo():
    x = torch.arange(4.0, requires_grad=True)
    (finding,) = audited(lambda: x.log().mean().backward())
    assert (finding.kind, finding.op, finding.phase) == ("invalid", "log", "forward")


def test_a_call_with_several_results_counts_once():
    (finding,) = audited(nn.LayerNorm(2), torch.tensor([[1.0, torch.nan]]))
    assert finding.count == 1
    assert "1 NaN value in" in finding.message


def test_a_batch_with_no_labels():
    (finding,) = audited(nn.CrossEntropyLoss(), torch.randn(2, 4), torch.full((2,), -100))
    assert "Every label is ignored" in finding.message


@pytest.mark.parametrize("policy", [None, hw.Policy(F16, ops={"mul": "float32"})])
def test_the_fix_for_an_op_in_place_says_to_rewrite_it(policy):
    x = torch.full((4,), 300.0, dtype=F16)
    with hw.audit() as report, under(policy):
        x *= x
    assert "in place" in report.findings[0].fix


def test_clipping_half_gradients():
    def run(policy):
        model = nn.Linear(16, 16).half()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if policy:
            model, optimizer = hw.prepare(model, optimizer, policy=policy, loss_scale=None)
        loss = model(torch.full((1, 16), 3e4, dtype=F16) / 2).float().sum()
        optimizer.backward(loss) if policy else loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    (finding,) = audited(run, None)
    assert not audited(run, finding.policy)


def test_a_python_sum_is_a_stalled_sum():
    (finding,) = audited(sum, (1 + 0.1 * torch.randn(600, 4)).to(BF16))
    assert finding.kind == "stalled sum"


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


def test_a_fix_keeps_a_wider_accumulator():
    model = nn.Sequential(nn.Linear(8, 8))
    nn.init.constant_(model[0].weight, 1e4)
    given = hw.Policy("float16", accumulate="float64")
    with hw.audit(model) as report, hw.autocast(given):
        model(torch.ones(8))
    assert report.findings[0].policy == report.policy == given.replace(modules={"0": "float32"})
