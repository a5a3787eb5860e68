import math

import pytest
import torch

from halfwise import kernels
from halfwise.kernels.update import adam_step, sgd_step
from halfwise.kernels.update.rounding import round_stochastically
from halfwise.kernels.update.state import Gate, Slot

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# Types of the weight, its copy and its state.
EXACT = {
    "float32": (F32, None, F32),
    "float16-copy": (F32, F16, F32),
    "bfloat16-copy": (F32, BF16, F32),
}
KINDS = {**EXACT, "stochastic": (BF16, None, BF16), "stochastic-weight": (BF16, None, F32)}

ADAM = {"lr": 0.01, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.1}
ADAM |= {"decoupled": True, "maximize": False}
SGD = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1, "nesterov": False, "maximize": False}
RULES = {
    "adamw": ADAM,
    "adam": ADAM | {"decoupled": False, "maximize": True},
    "adam-no-averages": ADAM | {"beta1": 0.0, "beta2": 0.0, "weight_decay": 0.0},
    "sgd": SGD | {"momentum": 0.0},
    "momentum": SGD,
    "nesterov": SGD | {"nesterov": True, "maximize": True, "weight_decay": 0.0},
}


def gate(apply=True, clip=1.0, seed=0):
    return Gate(torch.tensor(apply), torch.tensor(clip), torch.tensor(seed))


def step(slots, options, **shared):
    update = adam_step if "beta1" in options else sgd_step
    update(slots, gate(**shared), **options)


def make_slot(kind, value, options, grad_type=F32, stream=0):
    weight_type, copy_type, state_type = KINDS[kind]
    weight = value.to(weight_type, copy=True)
    copy = copy_type and torch.zeros_like(value, dtype=copy_type)
    states = 2 if "beta1" in options else int(options["momentum"] != 0)
    state = tuple(torch.zeros_like(value, dtype=state_type) for _ in range(states))
    grad = torch.randn_like(value).to(grad_type)
    count = torch.zeros(()) if states == 2 else None
    return Slot(weight.requires_grad_(), grad, copy, state, count, stream)


def written(slot):
    return [t for t in (slot.weight, slot.copy, *slot.state, slot.step) if t is not None]


def stock_optimizer(parameter, options):
    options = dict(options)
    if "beta1" not in options:
        return torch.optim.SGD([parameter], **options)
    kind = torch.optim.AdamW if options.pop("decoupled") else torch.optim.Adam
    return kind([parameter], betas=(options.pop("beta1"), options.pop("beta2")), **options)


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("kind", EXACT)
def test_against_torch_optim_in_float64(backend, assert_rounded, kind, rule):
    options, sizes = RULES[rule], [1, 0, 37, 64, 16_391]
    values, grad_types = torch.randn(sum(sizes)), [F32, F32, KINDS[kind][0], F32, KINDS[kind][0]]
    slots = [
        make_slot(kind, value, options, grad_type)
        for value, grad_type in zip(values.split(sizes), grad_types, strict=True)
    ]
    exact = values.double()
    optimizer = stock_optimizer(exact, options)
    for _ in range(3):
        for slot in slots:
            # Far from zero and from the decay term, where Adam's first steps are ill-conditioned.
            slot.grad.normal_().add_(slot.grad.sign() * 2)
        exact.grad = torch.cat([slot.grad.double() for slot in slots]) * 0.5
        optimizer.step()
        step(slots, options, clip=0.5)
    actual = torch.cat([slot.weight.detach() for slot in slots])
    assert_rounded(actual, exact, units=10, scale=exact.abs() + 0.05)
    for i, name in enumerate(["exp_avg", "exp_avg_sq"] if "beta1" in options else []):
        actual, expected = torch.cat([s.state[i] for s in slots]), optimizer.state[exact][name]
        assert_rounded(actual, expected, units=10, scale=expected.abs() + (i == 0))
    for slot in slots:
        assert slot.step is None or slot.step == 3
        assert slot.copy is None or torch.equal(slot.copy, slot.weight.to(slot.copy.dtype))


@pytest.mark.parametrize("rate_type", [F32, torch.float64], ids=str)
@pytest.mark.parametrize("options", [ADAM, SGD], ids=["adamw", "momentum"])
def test_a_rate_in_a_tensor_gives_the_bits_of_its_number(backend, options, rate_type):
    rate, results = torch.tensor([0, 0.013], dtype=rate_type)[1], []
    for lr in rate, rate.item():
        torch.manual_seed(0)
        slot = make_slot("float32", torch.randn(99), options)
        step([slot], options | {"lr": lr})
        results.append(written(slot))
    assert_same(*results)


def three_steps(kind, options, shape=(5, 3, 7, 11), layout=torch.contiguous_format):
    torch.manual_seed(1)
    value = torch.randn(shape).contiguous(memory_format=layout)
    slots = [make_slot(kind, value, options, stream=stream) for stream in (3, 2**63 + 5)]
    for seed in (0, -7, 2**40):
        step(slots, options, clip=0.7, seed=seed)
    return [written(slot) for slot in slots]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_every_instruction_set_gives_the_same_bits(backend, kind, layout):
    # PyTorch's square root need not be correctly rounded, so the reference's Adam may differ.
    rules = [SGD] if backend == "reference" else [SGD, ADAM]
    for options in rules:
        actual = three_steps(kind, options, layout=layout)
        with kernels.use("reference" if options is SGD else "portable"):
            assert_same(actual, three_steps(kind, options, layout=layout))


def test_stochastic_adam_is_unbiased_with_independent_bits(backend):
    value = torch.ones(100_000)
    rough, exact = make_slot("stochastic", value, ADAM), make_slot("float32", value, ADAM)
    rough.grad.fill_(0.37), exact.grad.fill_(0.37)
    step([rough, exact], ADAM)
    errors = torch.stack(
        [a.double() - b for a, b in zip(written(rough)[:3], written(exact)[:3], strict=True)]
    )
    assert (errors.mean(1).abs() < errors.std(1) * 0.015).all()
    assert (errors.corrcoef() - torch.eye(3)).abs().max() < 0.015


@pytest.mark.parametrize("kind", KINDS)
def test_rounding_of_any_float32(backend, kind):
    """With a weight of zero and these options, the new value is the gradient."""
    options = SGD | {"lr": 1.0, "momentum": 0.0, "weight_decay": 0.0, "maximize": True}
    bits = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12  # Includes every tie.
    value = (bits + torch.randint(-1, 2, bits.shape, dtype=torch.int32)).view(F32)
    slot = make_slot(kind, torch.zeros_like(value), options, stream=9)._replace(grad=value)
    step([slot], options, seed=4)
    if slot.copy is not None:
        assert_same(slot.copy, value.to(slot.copy.dtype))
    if kind in EXACT:
        expected = value.to(slot.weight.dtype)
    else:
        expected = round_stochastically(value, torch.tensor(4), 9)
    assert_same(slot.weight, expected)


@pytest.mark.parametrize("rule", ["adamw", "momentum"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_closed_gate_changes_nothing(any_kernels, kind, rule):
    slot = make_slot(kind, torch.randn(37), RULES[rule])
    step([slot], RULES[rule])
    before = [tensor.clone() for tensor in written(slot)]
    slot.grad.fill_(math.nan)
    step([slot], RULES[rule], apply=False, clip=math.nan)
    assert_same(written(slot), before)


def test_versions_rise_and_the_gradient_is_untouched(backend):
    slot = make_slot("bfloat16-copy", torch.randn(9), ADAM)
    grad, versions = slot.grad.clone(), [tensor._version for tensor in written(slot)]
    step([slot], ADAM, clip=0.5)
    assert all(t._version > old for t, old in zip(written(slot), versions, strict=True))
    assert torch.equal(slot.grad, grad)


@pytest.mark.parametrize("kind", KINDS)
def test_odd_layouts(backend, kind):
    value = torch.randn(6, 10)
    plain, transposed, gapped = (make_slot(kind, value, SGD) for _ in range(3))
    transposed = transposed._replace(grad=plain.grad.T.contiguous().T)
    base = gapped.weight.detach().repeat_interleave(2, 1)
    gaps = base[:, 1::2].clone()
    gapped = gapped._replace(weight=base[:, ::2], grad=plain.grad)
    step([plain, transposed, gapped], SGD)
    assert_same(written(transposed), written(plain))
    assert_same(written(gapped), written(plain))
    assert_same(base[:, 1::2], gaps)


def test_a_weight_listed_twice_takes_two_steps(backend):
    value = torch.randn(100_000)
    once, twice = make_slot("float32", value, SGD), make_slot("float32", value, SGD)
    twice.grad.copy_(once.grad)
    step([once], SGD), step([once], SGD), step([twice, twice], SGD)
    assert_same(written(twice), written(once))


def test_float64(any_kernels):
    weight = torch.randn(9).double()
    exact = weight.clone()
    exact.grad = torch.randn(9).double()
    step([Slot(weight, exact.grad, None, (weight * 0, weight * 0), torch.zeros(()), 0)], ADAM)
    stock_optimizer(exact, ADAM).step()
    torch.testing.assert_close(weight, exact, rtol=1e-13, atol=0)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"grad": torch.ones(3)}, ValueError),
        ({"grad": torch.ones(4).bfloat16()}, TypeError),
        ({"copy": torch.ones(5).half()}, ValueError),
        ({"weight": torch.ones(4).half()}, TypeError),
        ({"copy": torch.ones(4).short()}, TypeError),
        ({"copy": torch.ones(1).half().expand(4)}, ValueError),
        ({"state": (torch.ones(4),)}, ValueError),
        ({"state": (torch.ones(4), torch.ones(4).half())}, TypeError),
        ({"step": None}, ValueError),
    ],
)
def test_a_bad_slot_stops_the_whole_step(any_kernels, change, error):
    good, bad = (make_slot("float16-copy", torch.randn(4), ADAM) for _ in range(2))
    with pytest.raises(error):
        step([good, bad._replace(**change)], ADAM)
    assert good.step == 0


@pytest.mark.parametrize("kind", ["float32", "bfloat16-copy", "stochastic"])
def test_thread_count(same_on_any_threads, kind):
    same_on_any_threads(lambda: three_steps(kind, ADAM, shape=(70_001,)))
