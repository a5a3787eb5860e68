"""The op table: its names are real, and its readers agree about them."""

import fnmatch

import pytest
import torch

import halfwise as hw
from halfwise.diagnosis._ops import describe
from halfwise.policy import _table
from halfwise.policy._names import catalogue, kernel_name
from halfwise.policy._table import Trait, default_entry

aten = torch.ops.aten


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="Ops come and go.")
def test_every_name_in_the_table_is_the_canonical_name_of_an_op():
    schemas = (schema.name.partition("::") for schema in torch._C._jit_get_all_schemas())
    real = {kernel_name(name) for library, _, name in schemas if library == "aten"}
    real.update(catalogue())
    lists = [*(line[2] for line in _table._LINES), *(trait.value for trait in Trait)]
    globs = {glob for text in lists for glob in text.split()}
    assert {glob for glob in globs if not fnmatch.filter(real, glob)} == set()


def test_one_record_holds_the_rule_and_the_traits():
    entry = default_entry("exp")
    assert entry.rule == "float32"
    assert Trait.GROWS in entry.traits
    assert "exp2" in Trait.GROWS
    assert "expand" not in Trait.GROWS
    assert "expand" in Trait.MOVES


@pytest.mark.parametrize("op", [aten.cauchy_, aten.geometric_, aten.log_normal_, aten.normal_])
def test_a_draw_in_place_does_not_read_what_it_overwrites(op):
    assert not describe(op.default).reads_first


def test_a_draw_reads_its_parameters():
    assert describe(aten.normal.Tensor_float).reads_first


@pytest.mark.parametrize("wave", [torch.sin, torch.tan])
def test_the_audit_sees_a_rounded_angle(wave):
    angles = torch.linspace(0, 3000, 64)
    with hw.audit() as report:
        wave(angles.half())
    assert [finding.kind for finding in report.findings] == ["rounding"]


class Rotation(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(32, 32)

    def forward(self, x):
        angles = self.linear(x) * 100
        return torch.view_as_real(torch.polar(torch.ones_like(angles), angles))


def test_conversion_keeps_the_angle_of_polar_in_float32():
    result = hw.convert(Rotation().eval(), (torch.randn(4, 32),), policy="float16", tolerance=1)
    assert "computes or reads an angle" in result.report()
