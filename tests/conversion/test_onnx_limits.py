"""Small ONNX files that ask for much, and honest ones just inside the limits."""

import itertools
import sys

import numpy as np
import onnx
import pytest
from model_files import X, original
from onnx import helper, numpy_helper
from onnx_models import error, model, nodes, weight

import halfwise as hw
from halfwise.conversion._onnx import _blobs, _limits

pytestmark = pytest.mark.usefixtures("folder")

SHAPES = "float[n,64] x", "float[n,64] y"
HEADER = '<domain: "local", opset_import: ["": 18, "local": 1]>'
LONG = "n" * 100_000


def doubling(depth, leaf="(a) => (b) { b = Relu(a) }", passed="", call="y = local.Top(x)"):
    """A model whose function `Top` calls `leaf` 2**depth times."""
    names = [f"F{n}" for n in range(depth)] + ["Top"]
    takes, gives = ("<k>", f"<k: {passed} = @k>") if passed else ("", "")
    functions = [f"{HEADER} {names[0]} {leaf}"]
    for inner, outer in itertools.pairwise(names):
        body = f"t = local.{inner}{gives}(a)  b = local.{inner}{gives}(t)"
        functions.append(f"{HEADER} {outer} {takes} (a) => (b) {{ {body} }}")
    return model(call, *SHAPES, functions="\n".join(functions))


def _with_metadata():
    source = doubling(14)
    source.graph.node[0].metadata_props.add(key="k", value=LONG)
    return source


def _with_a_long_argument():
    reads = "(a) => (b) { b = Sum(" + ", ".join("a" * 5000) + ") }"
    return doubling(0, reads, call=f"{LONG} = Relu(x)  y = local.Top({LONG})")


FLOATS = f"[{', '.join(['1.0'] * 30_000)}]"
CONSTANT = "(a) => (b) { c = Constant<value_floats: floats = %s>()  b = Add(a, c) }"
BRANCH = "g () => (float[n,64] r) { r = Relu(x) }"
GROWING = {
    "empty functions": (lambda: doubling(40, "(a) => (a) {}"), "nodes and calls"),
    "nodes": (lambda: doubling(20), "nodes and calls"),
    "an attribute": (lambda: doubling(14, CONSTANT % FLOATS), "256 MiB"),
    "a default": (lambda: doubling(14, f"<k: floats = {FLOATS}> {CONSTANT % '@k'}"), "256 MiB"),
    "a reference": (
        lambda: doubling(14, f"<k> {CONSTANT % '@k'}", "floats", f"y = local.Top<k={FLOATS}>(x)"),
        "256 MiB",
    ),
    "a name": (lambda: doubling(14, f"(a) => (b) {{ {LONG} = Neg(a) b = Neg({LONG}) }}"), "256"),
    "an argument's name": (_with_a_long_argument, "256 MiB"),
    "a call's metadata": (_with_metadata, "256 MiB"),
    "a graph": (
        lambda: doubling(9, "<k> (a) => (a) {}", "graph", f"y = local.Top<k = {BRANCH}>(x)"),
        "takes a graph",
    ),
    "depth": (lambda: doubling(101), "nest over 100 deep"),
}


@pytest.mark.parametrize("name", GROWING)
def test_functions_that_grow_too_large(name):
    make, message = GROWING[name]
    with pytest.raises(ValueError, match=message):
        hw.convert(make())


def test_a_large_constant_in_a_function_is_stored_once():
    source = doubling(5, "(a) => (b) { c = Constant<value_float = 1.0>()  b = MatMul(a, c) }")
    tensor = numpy_helper.from_array(np.eye(64, dtype="f"))
    source.functions[0].node[0].attribute[0].CopyFrom(helper.make_attribute("value", tensor))
    result = hw.convert(source)
    assert len(nodes(result, "MatMul")) == 32
    assert len(result.model.graph.initializer) == 1
    assert error(result, source, x=X) < 1e-3


def _lines_run(source):
    count = 0

    def note(*_):
        nonlocal count
        count += 1
        return note

    # A trace function counts lines as well, and so sees a loop that calls nothing.
    before = sys.gettrace()
    sys.settrace(note)
    try:
        hw.convert(source, progress=False)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("functions", [1, 600])
def test_calls_cost_about_what_their_nodes_do(functions):
    def chain(op, **options):
        names = ["x", *(f"t{n}" for n in range(599)), "y"]
        body = " ".join(f"{names[n + 1]} = {op(n)}({names[n]})" for n in range(600))
        return model(body, *SHAPES, **options)

    text = " ".join(f"{HEADER} F{n} (a) => (b) {{ b = Relu(a) }}" for n in range(functions))
    called = chain(lambda n: f"local.F{n % functions}", functions=text)
    assert _lines_run(called) < 1.3 * _lines_run(chain(lambda _: "Relu"))


def test_inlining_binds_everything():
    functions = f"""
        {HEADER} Both <k: float = 0.5, unused> (a, low, high) => (b, a, b) {{
            h = LeakyRelu<alpha: float = @k>(a)
            t = Elu<alpha: float = @unused>(h)
            yes = Constant<value = bool {{1}}>()
            b = If<then_branch = g () => (float[n,64] r) {{ r = Clip(t, low, high) }},
                   else_branch = g () => (float[n,64] r) {{ r = Neg(t) }}>(yes) }}
    """
    body = """h = MatMul(x, w)  p, t, r = local.Both<k = 0.25>(h, "", one)  q = local.Both(p)
        y = Sum(q, t, r)"""
    written = """h = MatMul(x, w)  a = LeakyRelu<alpha = 0.25>(h)  e = Elu(a)  p = Clip(e, "", one)
        b = LeakyRelu<alpha = 0.5>(p)  q = Elu(b)  y = Sum(q, h, p)"""
    arrays = {"w": weight(1, 64), "one": 1.0}
    result = hw.convert(model(body, *SHAPES, functions=functions, **arrays))
    onnx.checker.check_model(result.model, full_check=True)
    assert not result.model.functions
    assert 0 < error(result, model(written, *SHAPES, **arrays), x=X) < 2e-3


def _sparse(name, *shape):
    values = numpy_helper.from_array(np.full(2, 3, "f"), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([0, 65])), shape)


def _in_a_function(*tensors):
    source = doubling(0, "(a) => (b) { b = MatMul(a, s0) }")
    for tensor in tensors:
        node = helper.make_node("Constant", [], [tensor.values.name], sparse_value=tensor)
        source.functions[0].node.insert(0, node)
    return source


def test_sparse_tensors_count_together():
    tensors = [_sparse(f"s{n}", 1 << 24) for n in range(8)]
    source = original()
    source.graph.sparse_initializer.extend(tensors)
    for large in source, _in_a_function(*tensors):
        with pytest.raises(ValueError, match="sparse tensors would take 536,870,912 bytes"):
            hw.convert(large)
    source.graph.sparse_initializer.append(_sparse("negative", -(1 << 40)))
    with pytest.raises(ValueError, match="impossible shape"):
        hw.convert(source)
    (dense,) = hw.convert(_in_a_function(_sparse("s0", 64, 64))).model.graph.initializer
    assert np.diag(numpy_helper.to_array(dense))[:3].tolist() == [3, 3, 0]


def test_tensors_that_share_external_data(refuses, folder):
    (folder / "data").write_bytes(bytes(1 << 20))

    def save(count):
        source = original()
        for number in range(count):
            (folder / f"{count}-{number}").hardlink_to("data")
            tensor = source.graph.initializer.add(name=f"t{number}", dims=[1 << 18], data_type=1)
            _blobs.point(tensor, location=f"{count}-{number}" if number < 100 else "data")
        (folder / "shared.onnx").write_bytes(source.SerializeToString())

    save(3)
    hw.convert("shared.onnx")
    save(300)
    with pytest.raises(ValueError, match="the same external data too often"):
        hw.convert("shared.onnx")


def test_a_functions_default_cannot_read_outside_the_folder(refuses, folder):
    (folder.parent / "secret").write_bytes(bytes(4))
    source = doubling(0, "<k: float = 1.0> (a) => (b) { b = Constant<value: tensor = @k>() }")
    tensor = onnx.TensorProto(data_type=1)
    _blobs.point(tensor, location="../secret")
    source.functions[0].attribute_proto[0].CopyFrom(helper.make_attribute("k", tensor))
    (folder / "bad.onnx").write_bytes(source.SerializeToString())
    refuses("bad.onnx", "outside the model's folder")


def nested(depth):
    source = model("", *SHAPES, c=True, w=weight(1, 64))
    graph, output = source.graph, "y"
    for level in range(depth):
        value = helper.make_tensor_value_info(f"e{level}", 1, ["n", 64])
        other = helper.make_graph([helper.make_node("Relu", ["x"], [value.name])], "e", [], [value])
        graph.node.append(helper.make_node("If", ["c"], [output], else_branch=other))
        graph = graph.node[-1].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = output = f"t{level}"
        graph.output.add(name=output).type.tensor_type.elem_type = 1
    graph.node.append(helper.make_node("MatMul", ["x", "w"], [output]))
    return source


def test_subgraphs_that_nest_too_deep(refuses, folder):
    assert 0 < hw.convert(nested(_limits.MAX_NESTING), [(X,)]).error < 2e-3
    for depth in 31, 32:
        (folder / "deep.onnx").write_bytes(nested(depth).SerializeToString())
        refuses("deep.onnx", "Subgraphs may be nested 30 deep")
    branch = "g () => (float[n,64] r) { r = local.F%d(a) }"
    functions = [f"{HEADER} F0 (a) => (b) {{ b = Relu(a) }}"] + [
        f"{HEADER} F{n + 1} (a) => (b) {{ b = If<then_branch = {branch % n}>(a) }}"
        for n in range(31)
    ]
    with pytest.raises(ValueError, match="inlined, it nests too deep"):
        hw.convert(model("y = local.F31(x)", *SHAPES, functions=" ".join(functions)))


def test_shapes_that_double_at_each_node():
    steps = " ".join(f"t{n + 1} = Gather(t{n}, t{n})" for n in range(25))
    source = model(f"t0 = Cast<to = 7>(x)  {steps}  y = Size(t25)", "float[1,1] x", "int64 y")
    with pytest.raises(ValueError, match="shapes of its values cannot be inferred in 16 MiB"):
        hw.convert(source)


def test_a_function_may_have_another_opset_if_its_ops_are_the_same():
    source = doubling(1)
    source.functions[0].opset_import[0].version = 14
    assert hw.convert(source, [(X,)]).error < 1e-3
    source.functions[0].opset_import[0].version = 13  # `Relu` changed in 14.
    with pytest.raises(ValueError, match="has version 13 of the opset"):
        hw.convert(source, [(X,)])
