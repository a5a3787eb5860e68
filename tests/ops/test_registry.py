"""What the families register."""

import pytest
import torch

from halfwise.ops import _op, _shortcuts
from halfwise.policy._names import catalogue
from halfwise.policy._table import Kind, default_entry


def test_every_name_is_an_op():
    names = {key for key in _op._PARTS if isinstance(key, str)} | _shortcuts._ONE_INPUT
    assert not names - catalogue().keys()


def test_no_product_or_quantiser_is_left_out():
    for name in catalogue():
        if default_entry(name).kind is Kind.PRODUCT:
            assert "widens" in _op._PARTS[name], name
        if name.startswith(("fake_quantize_", "fused_moving_avg_", "quantize_per_")):
            assert "kind_for" in _op._PARTS[name], name


@pytest.mark.parametrize("key", ["AutocastCPU", "AutocastCUDA"])
def test_autocast_does_what_the_shortcuts_count_on(key):
    def is_cast(name):
        packet = getattr(torch.ops.aten, name)
        names = [getattr(packet, overload).name() for overload in packet.overloads()]
        known = set(torch._C._dispatch_get_registrations_for_dispatch_key(key))
        return not known.isdisjoint(names)

    follows = [
        name for name in _shortcuts._ONE_INPUT if default_entry(name)[:2] == ("follow", Kind.STOCK)
    ]
    arithmetic = ["add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge"]
    assert not any(map(is_cast, [*follows, *arithmetic]))
    products = ["linear", "addmm", "matmul", "mm", "bmm", "conv1d", "conv2d", "conv3d"]
    assert all(map(is_cast, products))
