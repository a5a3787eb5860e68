# ruff: noqa: F401
import pytest
import torch
from cpu_cases.test_update import (
    ADAM,
    KINDS,
    RULES,
    SGD,
    Slot,
    assert_same,
    make_slot,
    step,
    test_a_bad_slot_stops_the_whole_step,
    test_a_closed_gate_changes_nothing,
    test_a_rate_in_a_tensor_gives_the_bits_of_its_number,
    test_a_weight_listed_twice_takes_two_steps,
    test_against_torch_optim_in_float64,
    test_float64,
    test_odd_layouts,
    test_rounding_of_any_float32,
    test_stochastic_adam_is_unbiased_with_independent_bits,
    test_versions_rise_and_the_gradient_is_untouched,
    three_steps,
    written,
)

from halfwise import kernels


def on_cpu(slot):
    def copy(tensor):
        return None if tensor is None else tensor.detach().to("cpu", copy=True)

    return Slot(*map(copy, slot[:3]), tuple(map(copy, slot.state)), copy(slot.step), slot.stream)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_bits_as_the_reference(backend, kind, layout):
    actual = three_steps(kind, SGD, layout=layout)
    with kernels.use("reference"):
        assert_same(actual, three_steps(kind, SGD, layout=layout))


@pytest.mark.parametrize("rule", RULES)
def test_a_mixed_list_gets_the_bits_of_the_cpu_kernels(launches, monkeypatch, rule):
    options, slots = RULES[rule], []
    for kind, (weight_type, _, _) in KINDS.items():
        for size, grad_type in [(32_776, weight_type), (5, weight_type), (77, torch.float32)]:
            value = torch.randn(size)
            slots.append(make_slot(kind, value, options, grad_type, 2**63 + len(slots)))
            slots[-1].grad[:2] = 1e-20  # Its square is subnormal.
    for i, slot in enumerate(slots):
        if slot.step is not None:
            slot.step.fill_(i**3)
    slots[0] = slots[0]._replace(grad=torch.randn(32_777)[1:])  # Not aligned.
    copies = list(map(on_cpu, slots))
    step(slots, options, clip=0.7, seed=-3)
    assert launches.count("_update") <= 2 * len(KINDS)
    assert launches.count("_count_steps") == ("beta1" in options)

    monkeypatch.setattr(kernels._triton.support, "DEVICE_TYPE", None)
    before = kernels.native_calls()
    with torch.device("cpu"):
        step(copies, options, clip=0.7, seed=-3)
    assert kernels.native_calls() > before
    assert_same([written(on_cpu(slot)) for slot in slots], list(map(written, copies)))


def test_a_long_list_takes_two_launches_and_stays_in_bounds(launches):
    flat = torch.ones(131, 4)
    slots = [make_slot("float32", row[:3], ADAM)._replace(weight=row[:3]) for row in flat]
    step(slots, ADAM)
    assert launches == ["_count_steps", "_update"]
    assert all(slot.step == 1 for slot in slots)
    assert (flat[:, :3] != 1).all()
    assert (flat[:, 3] == 1).all()
