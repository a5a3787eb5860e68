"""None of a `.pt2` file's text runs as Python, and honest text is still accepted."""

import collections
import dataclasses
import enum
import json
import logging
import sys
from pathlib import Path

import pytest
import torch
from program_files import (
    MARKER,
    PROGRAM,
    SAMPLE,
    call,
    changed,
    marker_ran,
    pickled,
    renamed,
    saved,
    unzipped,
    varied,
    written,
)
from torch import nn
from torch.export import Dim
from torch.utils import _pytree

import halfwise as hw
from halfwise.conversion._export import _archive, _formulas, _targets

pytestmark = pytest.mark.usefixtures("folder")
GRAPH, CALL = "graph_module/graph", "graph_module/module_call_graph/0/signature"
SIZE = f"{GRAPH}/tensor_values/batch_x/sizes/0/as_expr/expr_str"
S = "Symbol('s1', integer=True)"


def fixed(value, kind="as_string"):
    return changed(varied(), f"{GRAPH}/inputs/-2", {kind: value})


def in_branch(entries, place, value):
    nodes = json.loads(entries[PROGRAM])["graph_module"]["graph"]["nodes"]
    index = next(i for i, node in enumerate(nodes) if node["target"].endswith("cond"))
    return changed(entries, f"{GRAPH}/nodes/{index}/{place}", value)


def with_key(key, in_sample=True, in_spec=True):
    entries, (args, kwargs) = varied(), call()
    if in_sample:
        entries[SAMPLE] = pickled((({key: args[0]["x"]}, args[1]), kwargs))
    old, new = (json.dumps(json.dumps([k])) for k in ("x", key))
    return changed(entries, f"{CALL}/in_spec", lambda s: s.replace(old, new if in_spec else old))


def with_output(kind, context):
    leaf = {"type": None, "context": None, "children_spec": []}
    spec = [1, {"type": kind, "context": context, "children_spec": [leaf]}]
    return changed(varied(), f"{CALL}/out_spec", json.dumps(spec))


def with_guard(text):
    return changed(varied(), "guards_code", [text])


def with_node(target, *arguments):
    inputs = [{"name": name, "arg": arg, "kind": 1} for name, arg in arguments]
    node = {"target": target, "inputs": inputs, "outputs": [], "metadata": {}, "name": "added"}
    return changed(varied(), f"{GRAPH}/nodes", lambda nodes: [*nodes, node])


ENUM = json.dumps([{"__enum__": True, "fqn": "planted_module:Kind", "name": "A"}])
FACTORY = {
    "default_factory_module": "planted_module",
    "default_factory_name": "Kind",
    "dict_context": ["y"],
}
KEYWORD = {"name": f"**({MARKER} or dict()), k", "arg": {"as_int": 1}, "kind": 2}
ALTERED = {
    "size": lambda: changed(varied(), SIZE, lambda old: f"{MARKER} or {old}"),
    "string in a size": lambda: changed(varied(), SIZE, f"Max('{MARKER}', Integer(1))"),
    "size in a branch": lambda: in_branch(
        varied(),
        "inputs/1/arg/as_graph/graph/tensor_values/sin/strides/0",
        {"as_expr": {"expr_str": MARKER}},
    ),
    "guard": lambda: with_guard(f"{MARKER} or True"),
    "key in a guard": lambda: with_guard(f"""1 or L['"+str({MARKER})+"']"""),
    "fixed string": lambda: fixed(f"a' or {MARKER} or 'a"),
    "escape in a fixed string": lambda: fixed(f"\\x22+str({MARKER})+\\x22"),
    "string for a number": lambda: fixed(f"a' or {MARKER} or 'a", "as_int"),
    "placeholder": lambda: renamed(varied(), "gain", f"gain={MARKER}"),
    "fixed placeholder": lambda: renamed(varied(), "mode", f"mode, k={MARKER}, *rest, z"),
    "argument": lambda: changed(varied(), f"{CALL}/forward_arg_names/2", f"gain: {MARKER}"),
    "keyword": lambda: changed(
        varied(), f"{CALL}/in_spec", lambda s: s.replace("gain", f"gain':{MARKER} or gain, 'gain")
    ),
    "keyword of a node": lambda: in_branch(varied(), "inputs", lambda old: [*old, KEYWORD]),
    "branch": lambda: in_branch(varied(), "inputs/1/arg/as_graph/name", f'a"+str({MARKER})+"'),
    "weight": lambda: renamed(varied(), "layer.bias", f'layer.a"+str({MARKER})+"'),
    "buffer": lambda: renamed(varied(), "shift", f'a"+str({MARKER})+"'),
    "key in the sample": lambda: with_key(f'"+str({MARKER})+"', in_spec=False),
    "key in the inputs": lambda: with_key(f'"+str({MARKER})+"', in_sample=False),
    "enum": lambda: with_output("builtins.dict", ENUM),
    "defaultdict": lambda: with_output("collections.defaultdict", FACTORY),
    "second program": lambda: (
        (entries := varied())
        | {k.replace("model.", "b.").replace("model_", "b_"): v for k, v in entries.items()}
        | {"models/b.json": ALTERED["size"]()[PROGRAM]}
    ),
    "second entry": lambda: [*varied().items(), (PROGRAM, ALTERED["size"]()[PROGRAM])],
    "second key": lambda: (
        (entries := varied())
        | {PROGRAM: entries[PROGRAM][:-1] + f', "guards_code": ["{MARKER}"]}}'.encode()}
    ),
    "path out of a weight": lambda: renamed(varied(), "layer.bias", "layer.weight.T"),
    "path into Python": lambda: renamed(varied(), "layer.bias", "layer.__init__.__globals__"),
    "path into a branch": lambda: renamed(varied(), "layer.bias", "true_graph_0.graph.lint"),
    "function": lambda: with_node("torch.os.putenv", ("", {"as_string": "A"})),
    "function as an argument": lambda: with_node(
        "torch.ops.higher_order.wrap_with_set_grad_enabled",
        ("", {"as_bool": False}),
        ("", {"as_operator": "torch.os.getcwd"}),
    ),
    "repeated string": lambda: with_node(
        "_operator.mul", ("a", {"as_string": "a"}), ("b", {"as_int": 10**11})
    ),
    "power": lambda: with_node("_operator.pow", ("a", {"as_int": 9}), ("b", {"as_int": 9**9})),
    "range": lambda: changed(
        varied(), f"range_constraints/u{10**12}", {"min_val": 0, "max_val": 1}
    ),
}


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("place", ALTERED)
def test_text_that_could_run_is_refused(place, folder, monkeypatch):
    (folder / "planted_module.py").write_text(MARKER)
    monkeypatch.syspath_prepend(folder)
    with pytest.raises(ValueError, match=r"Cannot convert altered\.pt2: (?!PyTorch cannot load)"):
        hw.convert(written(ALTERED[place]()))
    assert not marker_ran()
    assert "planted_module" not in sys.modules


def test_metadata_is_not_followed_into_python():
    entries = changed(varied(), f"{GRAPH}/nodes/0/metadata/source_fn_stack", "a,torch.os.environ")
    entries = changed(entries, f"{GRAPH}/nodes/1/metadata/source_fn_stack", "a,torch.relu")
    nodes = _archive.load(written(entries))[0].graph.nodes
    assert [s for n in nodes for s in n.meta.get("source_fn_stack", ())] == [("a", torch.relu)]


def symbols(count, form):
    return ", ".join(form.format(S.replace("s1", f"s{i}")) for i in range(count))


@pytest.mark.parametrize(
    "text",
    [
        "9**9**9",
        "Pow(Integer(9), Pow(Integer(9), Integer(9)))",
        "Pow(" * 8 + "Integer(9)" + ", Integer(60))" * 8,
        f"PowByNatural({S}, Integer(1000000000))",
        f"Pow(Add({symbols(9, '{}')}), Integer(30))",
        f"Mul({symbols(30, 'Add({}, Integer(1))')})",
        f"Max({symbols(500, '{}')})",
        "Max(" + ", ".join(f"Max({symbols(n, '{}')})" for n in range(10, 20)) + ")",
        "Pow(Integer(3), TruncToInt(Pow(Float('1e-12', precision=53), Integer(-1))))",
        "Abs(" * 150 + S + ")" * 150,
        "Float('1e999999999', precision=53)",
        "Float('1.0', precision=1000000000)",
        "RoundDecimal(Integer(1), Integer(-1000000000))",
        "factorial(Integer(1000000000))",
        "Symbol('Integer')",
        f"{S}.name",
    ],
    ids=lambda text: text[:30],
)
def test_a_size_is_cheap_arithmetic(text):
    with pytest.raises(ValueError, match=r"too large|not plain arithmetic"):
        _formulas.size(text)


@pytest.mark.parametrize(
    "text",
    [
        "9**9**9",
        "1 << 10**12",
        "2 ** (L['x'].size()[0] * 10**9)",
        "round(1, -10**9)",
        "'a' * 10**10",
        "-" * 50_000 + "1",
        "1" + "+1" * 40_000,
        "L['x'].numpy().tofile(1)",
        "L['x'].__class__",
        "math.factorial(10**9)",
        "[0 for _ in L['x']]",
        "torch.save(1, 1)",
    ],
    ids=lambda text: text[:30],
)
def test_a_guard_is_cheap_arithmetic(text):
    with pytest.raises(ValueError, match=r"too large|not plain arithmetic"):
        _formulas.guard(text)


@pytest.mark.parametrize(
    "op",
    [
        "aten.from_file.default",
        "aten.save.default",
        "aten._print.default",
        "aten._reshape_alias.default",
        "aten.add.__class__",
        "debugprims.load_tensor.default",
        "_c10d_functional.all_reduce.default",
        "inductor._reinterpret_tensor.default",
        "export.access_subclass_inner_tensor.default",
        "higher_order.print",
        "higher_order.call_torchbind",
    ],
)
def test_an_op_only_computes(op):
    with pytest.raises(ValueError, match="more than compute"):
        _targets.checked(f"torch.ops.{op}")


def test_a_shape_is_cheap_to_multiply_out():
    terms = (f"Add({S.replace('s1', f's{n}')}, Integer(1))" for n in range(12))
    sizes = [{"as_expr": {"expr_str": term, "hint": {"as_int": 2}}} for term in terms]
    entries = changed(varied(), "graph_module/graph/tensor_values/linear/sizes", sizes)
    with pytest.raises(ValueError, match="shape of a tensor"):
        _archive.load(written(entries))


def test_a_refusal_comes_with_no_log(caplog, monkeypatch):
    logger = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    unknown = {"as_expr": {"expr_str": f"Add({S}, Integer(-1))", "hint": {"as_int": 2}}}
    entries = changed(varied(), "graph_module/graph/tensor_values/linear/sizes/0", unknown)
    with pytest.raises(ValueError, match="PyTorch cannot load it"):
        _archive.load(written(entries))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_an_unknown_op_is_named():
    with pytest.raises(ValueError, match=r"absent\.op\.default', which is not registered"):
        _archive.load(written(with_node("torch.ops.absent.op.default")))


Pair = collections.namedtuple("Pair", "left größe")
_pytree._register_namedtuple(Pair, serialized_type_name="halfwise_tests.Pair")


@dataclasses.dataclass
class Box:
    value: torch.Tensor


class Kind(enum.Enum):
    A = 1


torch.export.register_dataclass(Box, serialized_type_name="halfwise_tests.Box")


@torch.library.custom_op("halfwise_pt2_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor, mode: str) -> torch.Tensor:
    return 2 * x


doubled.register_fake(lambda x, mode: torch.empty_like(x))


class Sizes(nn.Module):
    def forward(self, x, y, count):
        image = nn.functional.max_pool2d(nn.functional.avg_pool2d(x, 3, 2), 2, ceil_mode=True)
        image = nn.functional.interpolate(image, scale_factor=1.5)
        side = torch.sym_max(x.shape[2] // 3, 2)
        found = y[y > 0]
        return image.flatten(1) * x.shape[3] ** -0.5, x.new_ones(side**2, count), found, y[1:]


class Flow(nn.Module):
    def forward(self, x):
        _, y = torch.while_loop(
            lambda i, v: i < 3, lambda i, v: (i + 1, v.sin()), (torch.tensor(0), x)
        )
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            y = doubled(y, 'any "text"\n')
        return torch._higher_order_ops.map(torch.cos, y) * x.sum().item()


class Names(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("a-b c", "层", "it's", "0")})

    def forward(self, données, input, *rest, text):
        x = sum(_pytree.tree_leaves((données, input, rest)))
        return {Kind.A: [part(x) for part in self.parts.values()], 'any "key"': x}


def sizes():
    given = torch.randn(2, 3, 21, 24), torch.randn(5), 3
    shapes = {0: (n := Dim("n")), 2: Dim.AUTO, 3: Dim.AUTO}, {0: 2 * n + 1}, Dim.DYNAMIC
    return torch.export.export(Sizes(), given, dynamic_shapes=shapes)


class Scales(nn.Module):
    def forward(self, images):
        tokens = torch.cat([nn.functional.avg_pool2d(i, 3, 1).flatten(1) for i in images], 1)
        return tokens.mT @ tokens


def scales():
    images = [torch.randn(2, 5 + n, 11 + n) for n in range(5)]
    return torch.export.export(
        Scales(), (images,), dynamic_shapes=([{1: Dim.AUTO, 2: Dim.AUTO}] * 5,)
    )


def flow():
    return torch.export.export(Flow(), (torch.randn(3, 2),))


def names():
    keys = "a b", "a.b#[c]", "back\\slash\n", "键", -7
    nested = {key: [torch.randn(2)] for key in keys}
    given = nested, Pair(torch.randn(2), Box(torch.randn(2))), torch.randn(1).expand(2)
    return torch.export.export(Names(), given, {"text": "naïve (1) #"})


def language_model():
    transformers = pytest.importorskip("transformers")
    small = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, use_cache=False, **small)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(9, (2, 5))
    return torch.export.export(model, (ids,), dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [sizes, scales, flow, names, language_model])
def test_an_honest_program_loads(make):
    program = make()
    for _ in range(2):  # A program that was loaded spells some sizes in another way.
        Path("m.pt2").write_bytes(saved(program))
        loaded, (args, kwargs) = _archive.load(Path("m.pt2"))[0], program.example_inputs
        assert _pytree.tree_structure(loaded.example_inputs) == program.call_spec.in_spec
        got = loaded.module()(*loaded.example_inputs[0], **loaded.example_inputs[1])
        wanted = program.module()(*args, **kwargs)
        assert all(map(torch.equal, _pytree.tree_leaves(got), _pytree.tree_leaves(wanted)))
        assert len(loaded._guards_code) == len(program._guards_code)
        program = loaded


def test_weights_in_the_layout_of_pytorch_2_8_load():
    layer = nn.Linear(2, 2)
    entries = unzipped(saved(torch.export.export(layer, (torch.ones(2),))))
    entries = {k: v for k, v in entries.items() if not k.startswith(("data/weights", "data/const"))}
    entries["data/weights/model.pt"] = pickled(layer.state_dict(keep_vars=True))
    entries["data/constants/model.pt"] = pickled({})
    assert torch.equal(_archive.load(written(entries))[0].module().weight, layer.weight)
