import copy
import dataclasses
import pickle

import pytest
import torch

import halfwise as hw
from halfwise.policy import When


@pytest.mark.parametrize("name", [torch.float16, "float16", "FP16", " Float16 ", "torch.float16"])
def test_a_type_has_many_spellings(name):
    assert hw.Policy(name) == hw.Policy(torch.float16)
    assert hw.autocast(name).policy.dtype == torch.float16


def test_defaults():
    policy = hw.Policy()
    assert (policy.dtype, policy.weights, policy.accumulate) == (torch.bfloat16, *["float32"] * 2)
    assert (policy.ops, policy.modules, policy.strict) == ({}, {}, False)


def test_is_an_immutable_value():
    ops = {"softmax": "float32", "pad": When("mode", "reflect", "float32")}
    policy = hw.Policy("fp16", ops=ops, modules={"head": "float32"})
    ops["exp"] = "half"
    assert "exp" not in policy.ops
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.strict = True
    with pytest.raises(TypeError):
        policy.ops["exp"] = "half"
    for twin in pickle.loads(pickle.dumps(policy)), copy.deepcopy(policy), policy.replace():
        assert twin == policy
        assert hash(twin) == hash(policy)
    assert policy.replace(strict=True) != policy
    assert policy.replace(dtype="bf16").modules == {"head": "float32"}


def test_repr_can_be_pasted():
    policy = hw.Policy("fp16", weights="master", ops={"pad": When("mode", "reflect", "float32")})
    assert eval(repr(policy), {"Policy": hw.Policy, "When": When}) == policy


@pytest.mark.parametrize(
    ("fields", "suggestion"),
    [
        ({"dtype": "bfloat"}, "bfloat16"),
        ({"weights": "mastr"}, "master"),
        ({"accumulate": "nativ"}, "native"),
        ({"wieghts": "master"}, "weights"),
        ({"ops": {"sofmax": "float32"}}, "softmax"),
        ({"ops": {"softmax": "folow"}}, "follow"),
        ({"ops": {"interpolate": When("mod", "bicubic", "float32")}}, "mode"),
        ({"modules": {"head": "flaot32"}}, "float32"),
    ],
)
def test_a_slip_gets_a_suggestion(fields, suggestion):
    with pytest.raises((TypeError, ValueError), match=f"Did you mean '{suggestion}'"):
        hw.Policy(**fields)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dtype": torch.int8}, "Choose from"),
        ({"dtype": "fp16", "weights": "stochastic"}, "needs bfloat16"),
        ({"strict": "yes"}, "true or false"),
        ({"ops": ["softmax"]}, "must map names"),
        ({"ops": {"view": "float32"}}, "computes nothing"),
        ({"ops": {"cat": "half", "torch.concat": "float32"}}, "two rules"),
        ({"modules": {"head": "follow"}}, "Choose from 'half', 'wide', 'float32'"),
    ],
)
def test_nonsense_is_refused(fields, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        hw.Policy(**fields)


@pytest.mark.parametrize("name", ["torch.softmax", "F.softmax", "aten::_softmax", "Tensor.softmax"])
def test_an_op_has_one_name(name):
    assert hw.Policy(ops={name: "float32"}).ops == {"softmax": "float32"}


def test_the_environment_sets_the_default_accumulator(monkeypatch):
    monkeypatch.setenv("HALFWISE_ACCUMULATE", "Float64")
    assert hw.Policy().accumulate == "float64"
    assert hw.Policy(accumulate="float32").accumulate == "float32"
    monkeypatch.setenv("HALFWISE_ACCUMULATE", "1")
    with pytest.raises(ValueError, match="HALFWISE_ACCUMULATE"):
        hw.Policy()
