"""A converted ONNX model uses only the half kernels that its runtime has."""

import onnx
import onnxruntime as ort
import pytest
import torch
from onnx import TensorProto
from onnx_models import convert, error, half_nodes, model, normal, stored, weight

import halfwise as hw
from halfwise.conversion._onnx._kernels import KERNELS

IMAGE, X = normal(1, 8, 8, 8), normal(4, 16)
CNN = """
    first = Conv(x, w)  clip = Clip(first, low, high)  pool = MaxPool<kernel_shape=[2,2]>(clip)
    second = Conv(pool, w)  y = ConvTranspose(second, v)
"""
ALL = {"first", "clip", "pool", "second", "y"}


def cnn(opset, body=CNN):
    w, v = (normal(8, 8, 3, 3, scale=0.1, seed=seed) for seed in (1, 2))
    shapes = "float[1,8,8,8] x", "float[1,8,a,b] y"
    return model(body, *shapes, opset=opset, w=w, v=v, low=0.0, high=6.0)


def opset_of(result):
    return next(opset.version for opset in result.model.opset_import if not opset.domain)


def all_half(dtype):
    return hw.Policy(dtype, ops={"*": "half"})


@pytest.mark.parametrize(
    ("options", "lacking", "name"),
    [
        ({}, {"clip", "pool", "y"}, "ONNX Runtime 1.32's CUDA provider"),
        ({"runtime": "tensorrt"}, set(), "TensorRT 10.15"),
        ({"runtime": "any"}, set(), None),
    ],
)
def test_bfloat16_keeps_to_the_runtimes_kernels(options, lacking, name):
    original = cnn(17)
    result = convert(original, (IMAGE,), policy="bfloat16", **options)
    assert half_nodes(result) == ALL - lacking
    why = f"{name} has no bfloat16 kernel for the op"
    assert result.float32_nodes == dict.fromkeys(lacking, why)
    assert stored(result)["v"] == TensorProto.BFLOAT16
    assert result.error == pytest.approx(error(result, original, x=IMAGE), rel=0.01)
    assert (f"Runtime      {name}" in str(result)) == bool(name)
    assert ("pool (MaxPool)" in str(result)) == bool(lacking)
    assert ("leaves MaxPool to the CPU" in " ".join(result.notes)) == bool(lacking)


@pytest.mark.parametrize(("runtime", "opset"), [("onnxruntime", 12), ("tensorrt", 11), ("any", 11)])
def test_opset_11_is_raised_for_a_float16_clip(runtime, opset):
    original = cnn(11)
    result = convert(original, (IMAGE,), runtime=runtime)
    assert (opset_of(result), half_nodes(result)) == (opset, ALL)
    assert error(result, original, x=IMAGE) < 2e-3


def test_an_older_clip_stays_in_float32():
    body = CNN.replace("Clip(first, low, high)", "Clip<min=0.0, max=6.0>(first)")
    result = convert(cnn(10, body), (IMAGE,))
    assert opset_of(result) == 10
    assert "clip" not in half_nodes(result)
    assert result.float32_nodes["clip"].endswith("no float16 kernel for the op in opset 10")


def test_the_opset_stays_if_raising_it_would_only_lose_a_kernel():
    original = model("h = MatMul(x, w)  r = RandomNormalLike(h)  y = Elu(h)", w=weight())
    for runtime, opset in ("onnxruntime", 18), ("any", 22):
        result = convert(original, policy=all_half("bfloat16"), runtime=runtime)
        assert opset_of(result) == opset
        assert "h" in half_nodes(result)


@pytest.mark.parametrize(("examples", "ops"), [([], {}), ([(IMAGE,)], {"Conv": "wide"})])
def test_max_pool_keeps_its_kernel_if_no_conv_is_half(examples, ops):
    result = convert(cnn(17), *examples, policy=hw.Policy("bfloat16", ops=ops))
    assert opset_of(result) == 21
    assert stored(result)["w"] == TensorProto.BFLOAT16
    assert "to the CPU" not in " ".join(result.notes)
    assert error(result, cnn(17), x=IMAGE) < 1e-2


@pytest.mark.parametrize(
    ("dtype", "op", "runtime"),
    [
        ("float16", "Tan", "onnxruntime"),
        ("float16", "EyeLike", "onnxruntime"),
        ("bfloat16", "LeakyRelu", "onnxruntime"),
        ("bfloat16", "Mish", "tensorrt"),
    ],
)
def test_no_policy_or_subgraph_brings_back_a_missing_kernel(dtype, op, runtime):
    branches = f"""
        h = MatMul(x, w)
        y = If(c) <then_branch = a () => (float[n,16] t) {{ t = {op}(h) }},
                   else_branch = b () => (float[n,16] e) {{ e = Relu(h) }}>
    """
    original = model(branches, "float[n,16] x, bool c", opset=22, w=weight())
    policy = hw.Policy(dtype, ops={"*": "half", op: "half"})
    assert "t" in half_nodes(convert(original, policy=policy, runtime="any"))
    result = convert(original, policy=policy, runtime=runtime)
    assert half_nodes(result) & {"h", "t", "e"} == {"h", "e"}
    assert f"no {dtype} kernel" in result.float32_nodes["t"]


def test_weights_are_only_ever_floats():
    """Neither runtime is asked for a 16-bit integer, which TensorRT has no type for."""
    body = "h = MatMul(x, w)  r = Round(h)  y = MatMul(r, v)"
    result = convert(model(body, w=weight(), v=weight(2)), (X,), runtime="tensorrt")
    assert stored(result) == {"w": TensorProto.FLOAT, "v": TensorProto.FLOAT16}


def test_an_op_that_tensorrt_refuses_is_named():
    original = model("h = MatMul(x, w)  y, i = Unique<axis=0>(h)", w=weight())
    assert "has no Unique of any type" in convert(original, runtime="tensorrt").notes[0]
    assert "Unique" not in " ".join(convert(original).notes)


def test_other_domains_and_new_opsets_are_named_for_tensorrt():
    original = model("h = MatMul(x, w)  y = com.microsoft.FastGelu(h)", opset=25, w=weight())
    notes = " ".join(convert(original, runtime="tensorrt").notes)
    assert "has no com.microsoft::FastGelu" in notes
    assert "opsets up to 24" in notes
    assert not [note for note in convert(original).notes if "Like the original" in note]


def test_a_wrong_runtime_is_refused(command, refuses):
    refuses("m.onnx --runtime tensort", "Did you mean 'tensorrt'?")
    refuses("m.onnx --runtime ORT", "Did you mean 'onnxruntime'?")
    assert "TensorRT 10.15" in command("m.onnx -o out.onnx --runtime TensorRT")[1]
    with pytest.raises(TypeError, match="runtime must be"):
        hw.convert(cnn(17), runtime=None)
    with pytest.raises(ValueError, match="is for ONNX"):
        hw.convert(torch.nn.Linear(16, 4), [(X,)], runtime="tensorrt")


@pytest.mark.parametrize("runtime", ["onnxruntime", "tensorrt"])
def test_a_table_names_only_real_ops(runtime):
    kernels = KERNELS[runtime]
    listed = [*kernels.both, *kernels.float16, *(kernels.neither or ())]
    assert len(listed) == len(set(listed))
    assert [op for op in listed if not onnx.defs.has(op)] == []


@pytest.mark.skipif(
    "CUDAExecutionProvider" not in ort.get_available_providers(), reason="needs onnxruntime-gpu"
)
@pytest.mark.parametrize("half", [TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_the_table_is_the_cuda_providers(half):
    """For a new release, this lists the ops to add and to drop."""
    import onnx_ir as ir
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    dtype = ir.DataType(half)
    wanted = f"tensor({dtype.name.lower()})"
    kernels = [k for k in get_all_opkernel_def() if k.provider[:4] == "CUDA" and not k.domain]
    wrong = set()
    for op in {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}:
        for opset in (opset for opset in range(9, 22) if onnx.defs.has(op, opset)):
            schema = onnx.defs.get_schema(op, opset)
            takes_it = wanted in str([c.allowed_type_strs for c in schema.type_constraints])
            if takes_it and not schema.deprecated:
                exists = any(
                    k.version_range[0] <= schema.since_version <= k.version_range[1]
                    and wanted in str(k.type_constraints)
                    for k in kernels
                    if k.op_name == op
                )
                if exists == bool(KERNELS["onnxruntime"].lack(op, opset, dtype)):
                    wrong.add(op)
    assert wrong == ({"ArgMax", "ArgMin"} if half == TensorProto.BFLOAT16 else set())
