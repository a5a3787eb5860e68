"""A converted ONNX model keeps its author's metadata, and none of its exporter's traces."""

import io
import warnings
from collections import Counter

import onnx
import pytest
import torch
from model_files import X
from onnx_models import model, nodes, normal, weight
from torch import nn

import halfwise as hw
from halfwise.conversion._onnx import _blobs

pytestmark = pytest.mark.usefixtures("folder")

HEADER = '<domain: "local", opset_import: ["": %d, "local": 1]>'


def everything(opset):
    """A model with a function, a subgraph, and constants both large and small."""
    body = """
        i = Conv(x, k)  h = MatMul(i, w)  c = Constant<value_float = 1.0>()  m = MatMul(h, c)
        a = Add(m, b)  f = local.F(a)
        u = If<then_branch = g () => (float[n,4,8,64] p) { o = Relu(f)  p = Neg(o) },
               else_branch = g () => (float[n,4,8,64] q) { q = LeakyRelu<alpha = 0.5>(f) }>(yes)
        y = MatMul(u, w)"""
    source = model(
        body,
        "float[n,4,8,64] x",
        "float[n,4,8,64] y",
        opset,
        f"{HEADER % opset} F (r) => (s) {{ t = Relu(r)  s = Tanh(t) }}",
        k=normal(4, 4, 1, 1),
        w=weight(1, 64),
        b=normal(64),
        yes=True,
    )
    tensor = onnx.numpy_helper.from_array(weight(2, 64))
    source.graph.node[2].attribute[0].CopyFrom(onnx.helper.make_attribute("value", tensor))
    for graph, name in (source.graph, "h"), (source.functions[0], "t"):
        graph.value_info.append(onnx.helper.make_tensor_value_info(name, 1, ["n", 4, 8, 64]))
    return source


def holders(source):
    yield source
    yield from (tensor for tensor, _ in _blobs.tensors(source))
    for graph in (g for top in (source.graph, *source.functions) for g in _blobs.graphs(top)):
        yield from (*graph.node, *graph.value_info)
        if isinstance(graph, onnx.GraphProto):
            yield from (graph, *graph.input, *graph.output)


@pytest.mark.parametrize(
    ("opset", "policy"), [(18, "float16"), (8, "float16"), (11, "bfloat16"), (18, "float32")]
)
def test_the_authors_metadata_survives(opset, policy):
    source, texts = everything(opset), []

    def text():
        texts.append(f"<{len(texts)}>")
        return texts[-1]

    for holder in holders(source):
        holder.doc_string = text()
        holder.metadata_props.add(key=text(), value=text())
    source.producer_name, source.producer_version, source.domain = text(), text(), text()
    source.model_version = 7
    for value in (*source.graph.input, *source.graph.output, *source.graph.value_info):
        value.type.denotation, value.type.tensor_type.shape.dim[0].denotation = text(), text()
    for name in "w", "h", "y":
        note = source.graph.quantization_annotation.add(tensor_name=name)
        note.quant_parameter_tensor_names.add(key=text(), value="b")
    result = hw.convert(source, [(normal(2, 4, 8, 64),)], policy=policy)
    assert ("opset was raised" in str(result.notes)) == (opset < 18)
    after = result.model
    saved = after.SerializeToString()
    assert [text for text in texts if text.encode() not in saved] == []
    assert after.model_version == 7
    assert {"w", "h", "y"} <= {note.tensor_name for note in after.graph.quantization_annotation}
    for old, new in zip(*((*m.graph.input, *m.graph.output) for m in (source, after)), strict=True):
        assert new == old
    for holder in holders(after):
        assert max(Counter(entry.key for entry in holder.metadata_props).values(), default=1) == 1


def test_a_node_that_a_newer_opset_replaces_keeps_its_name_and_notes():
    up = "Upsample<scales = [1.0, 1.0, 1.0, %s]>"
    body = f"h = MatMul(x, w)  a = {up % 2.0}(h)  b = {up % 3.0}(h)  y = Concat<axis = 3>(a, b)"
    source = model(body, "float[1,1,4,16] x", "float[1,1,4,80] y", 8, w=weight())
    for node in source.graph.node:
        node.doc_string = f"about {node.name}"
    resizes = nodes(hw.convert(source), "Resize")
    found = [(node.name, *node.output, node.doc_string) for node in resizes]
    assert found == [("a", "a", "about a"), ("b", "b", "about b")]


@pytest.mark.parametrize("policy", ["float16", "float32"])
def test_the_exporters_traces_do_not(folder, policy):
    source = everything(18)
    trace = 'File "/home/private/net.py", line 3, in forward\n    return private(x)'
    for holder in holders(source):
        holder.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
        if isinstance(holder, onnx.NodeProto):
            holder.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'fc', 'mm']")
            holder.doc_string = "Mine (2): kept\nC:\\private dir\\net.py(3): forward\n"
    onnx.save(source, "in.onnx", save_as_external_data=True, location="data", size_threshold=0)
    source = onnx.load("in.onnx", load_external_data=False)
    for tensor in source.graph.initializer:
        tensor.external_data.add(key="basepath", value="/home/private")
    (folder / "in.onnx").write_bytes(source.SerializeToString())
    result = hw.convert("in.onnx", policy=policy)
    result.save("out.onnx")
    for data in (folder / "out.onnx").read_bytes(), result.model.SerializeToString():
        assert b"private" not in data
        assert b"['', 'fc', 'mm']" in data
        assert b"Mine (2): kept" in data


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, x):
        return self.layer(x).relu()  # an unpublished remark


@pytest.mark.parametrize("scripted", [False, True])
def test_the_torchscript_exporters_traces(scripted):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        net = torch.jit.script(Net()) if scripted else Net()
        torch.onnx.export(net, (torch.from_numpy(X),), file, dynamo=False, verbose=True)
    assert __file__.encode() in file.getvalue()
    converted = hw.convert(onnx.load_from_string(file.getvalue())).model
    assert [node.doc_string for node in converted.graph.node if node.doc_string.strip()] == []


def test_constants_gain_no_names():
    body = "h = MatMul(x, w)  shape = Constant<value = int64[2] {-1, 16}>()  y = Reshape(h, shape)"
    (constant,) = nodes(hw.convert(model(body, w=weight())), "Constant")
    assert not constant.attribute[0].t.name
