"""What a tolerance bounds, in `convert` and `tune`, and what the report says of logits."""

import io
import re

import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx_tools import in_real_half, run
from torch import nn

import halfwise as hw

X = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The older ONNX exporter
FORMATS = pytest.mark.parametrize("form", ["module", "onnx"])


class Classifier(nn.Module):
    def __init__(self, constant=0.0, wrap=lambda logits, hidden: logits):
        super().__init__()
        self.body, self.head, self.wrap = nn.Linear(16, 32), nn.Linear(32, 50), wrap
        self.head.weight.data *= 4
        self.head.bias.data += constant

    def forward(self, x):
        hidden = self.body(x)
        return self.wrap(self.head(hidden), hidden)


def by_name(logits, hidden):
    return {"hidden_states": hidden, "logits": logits}


def converted(form, model, names=None, **options):
    """Return the conversion, and what it gives for `X`."""
    if form == "module":
        result = hw.convert(torch.export.export(model, (X,)), [(X,)], **options)
        return result, result.model(X)
    file = io.BytesIO()
    torch.onnx.export(model, (X,), file, input_names=["x"], output_names=names, dynamo=False)
    result = hw.convert(onnx.load_from_string(file.getvalue()), [(X,)], **options)
    outputs = [*map(torch.from_numpy, run(in_real_half(result.model), {"x": X.numpy()}))]
    return result, dict(zip(names, outputs, strict=True)) if names else outputs[0]


def divergence(got, wanted):
    got, wanted = (side.double().log_softmax(-1) for side in (got, wanted))
    return F.kl_div(got, wanted, log_target=True, reduction="batchmean").item()


def centred_error(got, wanted):
    got, wanted = (side.double() - side.double().mean(-1, True) for side in (got, wanted))
    return ((got - wanted).norm() / wanted.norm()).item()


@FORMATS
def test_a_constant_in_the_logits_does_not_ease_the_default_bound(form):
    model = Classifier(constant=-74)
    result, got = converted(form, model, policy="bfloat16")
    assert result.error == pytest.approx(centred_error(got, model(X)), rel=0.01)
    assert result.error < 1e-2
    assert 0 < result.half_share < 1


@FORMATS
def test_kl_is_bounded_and_reported(form):
    model, names = Classifier(-74, by_name), ["hidden_states", "logits"]
    wanted = model(X)["logits"]
    for tolerance, is_all_half in (0.1, True), (1e-4, False):
        options = {"policy": "bfloat16", "metric": "kl", "tolerance": tolerance}
        result, got = converted(form, model, names, **options)
        assert result.error == pytest.approx(divergence(got["logits"], wanted), rel=0.01)
        assert result.error <= tolerance
        assert (result.half_share == 1) == is_all_half
        same = int((got["logits"].argmax(-1) == wanted.argmax(-1)).sum())
        assert same < 64 or not is_all_half
        (line,) = re.findall("As logits +(.*)\nSize", str(result))
        assert line.startswith(f"logits: KL divergence {result.error:.2e}, top choices agree")
        assert line.endswith(f"({same} of 64)")


@FORMATS
def test_a_function_gets_results_as_the_model_returns_them(form):
    def worst(result, exact):
        return (result["hidden_states"] - exact["hidden_states"]).abs().max()

    model, names = Classifier(wrap=by_name), ["hidden_states", "logits"]
    result, got = converted(form, model, names, metric=worst, tolerance=1e-5)
    assert worst(got, model(X)) <= 1e-5
    assert result.half_share == pytest.approx(50 / 66)  # Only the head, which it does not read.
    assert "(your metric)" in str(result)


def test_a_map_of_logits_is_reported_by_its_classes():
    model = Classifier(wrap=lambda logits, _: {"logits": logits.view(1, 8, 8, 50).movedim(3, 1)})
    result, got = converted("onnx", model, ["logits"], policy="bfloat16")
    rows = (side["logits"].movedim(1, 3).reshape(64, 50) for side in (got, model(X)))
    found = re.search(r"logits: KL divergence (\S+), .* of 64\)", str(result))
    assert float(found[1]) == pytest.approx(divergence(*rows), rel=0.01)


def test_a_function_that_writes_to_its_arguments_spoils_no_comparison():
    def errors(subtract):
        def worst(result, exact):
            return subtract(exact, result).abs().max()

        comparison = hw.compare(model, [(X,)], policies="bfloat16", metric=worst)
        return [row.error for row in comparison.rows]

    model = Classifier()
    assert errors(torch.Tensor.sub_) == errors(torch.sub)


def test_an_overflow_counts_in_an_output_that_the_metric_does_not_read():
    model = Classifier(wrap=lambda logits, hidden: {"logits": logits, "big": 1e3 * hidden * 1e3})
    policy = hw.Policy("float16", ops={"mul": "half"})
    with pytest.raises(hw.PrecisionError, match="cannot be met"):
        converted("module", model, policy=policy, metric="kl")


def test_a_function_may_hold_labels_for_the_examples():
    model = Classifier()
    labels = model(X).argmax(-1)

    def extra_loss(result, exact):
        return (F.cross_entropy(result, labels) - F.cross_entropy(exact, labels)).abs()

    result = hw.convert(model, [(X,)], metric=extra_loss)
    assert result.error == pytest.approx(extra_loss(result.model(X), model(X)).item(), abs=1e-6)


@pytest.mark.parametrize("call", [hw.convert, hw.tune])
def test_a_metric_that_cannot_work_is_refused(call):
    with pytest.raises(ValueError, match="Did you mean 'cosine'"):
        call(Classifier(), [(X,)], metric="cosin")
    for sign in 1, -1:
        with pytest.raises(ValueError, match="must measure error"):
            call(Classifier(), [(X,)], metric=lambda a, b, s=sign: s * F.cosine_similarity(a, b)[0])
    with pytest.raises(TypeError, match="not <class"):
        call(Classifier(), [(X,)], metric=nn.MSELoss)
    with pytest.raises(ValueError, match="vector of floats"):
        call(Classifier(wrap=lambda logits, _: logits.sum()), [(X,)], metric="kl")


@pytest.mark.parametrize(
    ("metric", "measure", "tolerance"),
    [("l2", centred_error, 1e-2), ("kl", divergence, 1e-4), (divergence, divergence, 1e-4)],
)
def test_tune_meets_the_bound(metric, measure, tolerance):
    model = Classifier(constant=-74)
    policy = hw.tune(model, [(X,)], policy="bfloat16", metric=metric, tolerance=tolerance)
    errors = []
    for each in "bfloat16", policy:
        with hw.autocast(each):
            got = model(X)
        errors.append(measure(got, model(X)))
    assert errors[0] > tolerance >= errors[1] > 0
    assert "body" not in policy.modules


def test_the_command_takes_a_metric(command, refuses):
    status, out, _ = command("m.onnx -o out.onnx --examples x.npz --metric cosine")
    assert status == 0
    assert 0 < float(re.search(r"Error +(\S+) \(cosine distance\)", out)[1]) < 1e-6
    refuses("m.onnx --metric l1", "Unknown metric 'l1'")
