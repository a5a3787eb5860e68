"""Properties of the planner, over random small graphs."""

import itertools

import numpy as np
import onnx
from hypothesis import given, settings, strategies as st
from onnx_models import F32, convert, half_nodes, model, nodes, normal
from onnx_tools import element_types, run

import halfwise as hw
from halfwise.conversion._min_cut import HALF, WIDE, half_side
from halfwise.conversion._plan import CAST_OVERHEAD

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def subsets(items):
    return (set(c) for n in range(len(items) + 1) for c in itertools.combinations(items, n))


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 9), st.sets(st.integers(0, 8), max_size=4)), max_size=14),
    st.sets(st.integers(2, 8)),
)
def test_the_cut_is_the_cheapest(nets, preferred):
    def cost(half):
        return sum(price for price, net in nets if net & half and net - half)

    half = half_side(9, nets, preferred)
    assert HALF in half
    assert WIDE not in half
    choices = [{HALF} | free for free in subsets(range(2, 9))]
    best = min(map(cost, choices))
    assert cost(half) == best
    assert all(other & preferred <= half for other in choices if cost(other) == best)


def test_costs_beyond_32_bits():
    nets = [(10**13, {HALF, 2}), (10**12, {2, 3}), (10**14, {3, WIDE})]
    assert half_side(4, nets) == {HALF, 2}


@st.composite
def graphs(draw):
    """Return a list of (op, inputs, rule), and the length of each value. Value 0 is the input."""
    steps, lengths = [], [200]
    for _ in range(draw(st.integers(1, 9))):
        op = draw(st.sampled_from(["Relu", "Add", "Concat"]))
        a = draw(st.integers(0, len(lengths) - 1))
        partners = [i for i, n in enumerate(lengths) if op == "Concat" or n == lengths[a]]
        inputs = [a] if op == "Relu" else [a, draw(st.sampled_from(partners))]
        steps.append((op, inputs, draw(st.sampled_from([None, None, "half", "float32"]))))
        lengths.append(sum(lengths[i] for i in inputs) if op == "Concat" else lengths[a])
    return steps, lengths


@seeded
@given(graphs())
def test_a_random_graph_is_well_typed_and_has_the_cheapest_casts(graph):
    steps, lengths = graph
    lines = [
        f"v{n} = {op}{'<axis=0>' * (op == 'Concat')}({', '.join(f'v{i}' for i in inputs)})"
        for n, (op, inputs, _) in enumerate(steps, 1)
    ]
    ends = [n for n in range(1, len(lengths)) if all(n not in step[1] for step in steps)]
    outputs = ", ".join(f"float[{lengths[n]}] v{n}" for n in ends)
    original = model(" ".join(lines), "float[200] v0", outputs)
    rules = {n: rule for n, (_, _, rule) in enumerate(steps, 1) if rule}
    modules = {f"v{n}": rule for n, rule in rules.items()}
    policy = hw.Policy("float16", ops={"*": "follow"}, modules=modules)
    result = convert(original, policy=policy, progress=False)

    def cost(half):
        readers = [
            {n in half for n, s in enumerate(steps, 1) if v in s[1]} for v in range(len(lengths))
        ]
        sides = [{v in half, *read, *[False] * (v in ends)} for v, read in enumerate(readers)]
        return sum(
            CAST_OVERHEAD + n for n, side in zip(lengths, sides, strict=True) if len(side) > 1
        )

    forced = {n for n, rule in rules.items() if rule == "half"}
    free = [n for n in range(1, len(lengths)) if n not in rules]
    assert forced <= {int(name[1:]) for name in half_nodes(result)} <= {*forced, *free}
    inferred = onnx.shape_inference.infer_shapes(result.model).graph
    values = (*inferred.input, *inferred.value_info, *inferred.output)
    sizes = {value.name: value.type.tensor_type.shape.dim[0].dim_value for value in values}
    paid = sum(CAST_OVERHEAD + sizes[cast.input[0]] for cast in nodes(result, "Cast"))
    assert paid == min(cost(forced | chosen) for chosen in subsets(free))
    types, feed = element_types(result.model), {"v0": np.abs(normal(200))}
    assert all(types[f"v{n}"] == F32 for n in [0, *ends])
    for got, wanted in zip(run(result.model, feed), run(original, feed), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=5e-3)
