"""A damaged ONNX file gives a model or a ValueError, and never a crash or another exception."""

import random
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_models import model, normal, weight

import halfwise as hw

pytestmark = pytest.mark.usefixtures("folder")

NUMBERS = 0, 1, -1, 2, 3, 7, 8, 10, 16, 24, 64, 255, 2**31 - 1, 2**40, -(2**63)
WORDS = (
    *("", "x", "y", "h", "w", "k", "F", "local", "ai.onnx", "If", "Loop", "Constant", "Cast"),
    *("value", "location", "#0", "..", "data", "-1", "1e9", "9" * 30, "a" * 300, "\0", "\n"),
)


def seed_file(opset):
    """Write a model with a bit of everything, and return it without its external data."""
    function = f"""<domain: "local", opset_import: ["": {opset}]> F <k: float = 0.5> (a) => (b) {{
        t = LeakyRelu<alpha: float = @k>(a)  b = Softmax<axis = 1>(t) }}"""
    body = """h = MatMul(x, w)  f = local.F<k = 0.1>(h)  r = Reshape(f, shape)  a = Add(r, s)
        u = If<then_branch = g () => (float[n,24] p) { p = Gemm(a, w, b) },
               else_branch = g () => (float[n,24] q) { q = Cast<to = 1>(a) }>(yes)
        c = Constant<value = float[1] {2.0}>()  y = Mul(u, c)"""
    arrays = {"w": weight(1, 24), "b": normal(24), "shape": [-1, 24], "yes": True}
    source = model(body, "float[n,24] x", "float[n,24] y", opset, function, **arrays)
    values, places = numpy_helper.from_array(normal(2), "s"), numpy_helper.from_array(np.arange(2))
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [24]))
    source.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['a', 'b']")
    source.graph.node[0].doc_string = source.graph.output[0].doc_string = "note"
    onnx.save(source, "m.onnx", save_as_external_data=True, location="data", size_threshold=90)
    return Path("m.onnx").read_bytes(), Path("data").read_bytes()


def messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from messages(inner)


def mutate_field(data, rng):
    source = onnx.ModelProto.FromString(data)
    every = list(messages(source))
    message = rng.choice(every)
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.7 else message.DESCRIPTOR.fields)
    old = getattr(message, field.name)
    if field.message_type:
        alike = [m for m in every if field.message_type == m.DESCRIPTOR]
        new = field.message_type._concrete_class()
        new.ParseFromString(rng.choice(alike).SerializeToString() if alike else b"")
    elif field.type == field.TYPE_BYTES:
        new = rng.randbytes(rng.choice([0, 1, 4, 16]))
    else:
        new = rng.choice(WORDS if field.type == field.TYPE_STRING else NUMBERS)
    try:
        if rng.random() < 0.2:
            message.ClearField(field.name)
        elif hasattr(old, "append"):
            if old and rng.random() < 0.6:
                del old[rng.randrange(len(old))]
            if rng.random() < 0.7:
                old.insert(rng.randint(0, len(old)), new)
        elif field.message_type:
            old.CopyFrom(new)
        else:
            setattr(message, field.name, new)
    except ValueError:  # The number does not fit the field.
        pass
    return source.SerializeToString()


def mutate_bytes(data, rng):
    at, kind = rng.randrange(len(data)), rng.random()
    if kind < 0.1:
        return data[:at]
    return data[:at] + rng.randbytes(1) + data[at + (1 if kind < 0.9 else rng.choice([0, 2])) :]


def mutate(data, weights, rng):
    if (kind := rng.random()) < 0.1:
        weights = mutate_bytes(weights, rng)
    elif kind < 0.35:
        data = mutate_bytes(data, rng)
    else:
        for _ in range(rng.choice([1, 1, 2, 3])):
            data = mutate_field(data, rng)
    Path("m.onnx").write_bytes(data)
    Path("data").write_bytes(weights)


def converts(policy, examples=()):
    try:
        with warnings.catch_warnings(action="ignore"):
            result = hw.convert("m.onnx", examples, policy=policy, progress=False)
    except ValueError:
        return False
    assert str(result)
    assert result.model.graph.output
    result.save("out.onnx")
    onnx.load("out.onnx")
    return True


@pytest.mark.parametrize(("opset", "policy"), [(18, "float16"), (11, "bfloat16"), (8, "float16")])
def test_mutated_files(opset, policy):
    files, rng, converted = seed_file(opset), random.Random(opset), 0
    assert converts(policy)
    for _ in range(150):
        mutate(*files, rng)
        converted += converts(policy)
    assert 15 < converted < 135
