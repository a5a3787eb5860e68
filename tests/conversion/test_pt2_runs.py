"""A run of a `.pt2` file's graph is limited in memory and time, and cannot crash the process."""

import os
import sys

import pytest
import torch
from torch import nn

import halfwise as hw
from halfwise.conversion import _memory_limit

pytestmark = [
    pytest.mark.usefixtures("folder"),
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the limits"),
]
X = torch.ones(2, 4)


class Plus(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.layer, self.extra = nn.Linear(4, 4), extra

    def forward(self, x):
        return self.layer(x) + self.extra(x)


def saved(extra):
    torch.export.save(torch.export.export(Plus(extra), (X,)), "m.pt2")
    return "m.pt2"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda x: torch.ones(1 << 27).sum(), "one run may take"),
        (lambda x: torch.bincount(x.long().flatten() << 26).sum(), "one run may take"),
        (lambda x: (x.long() << 63).div(-x.long(), rounding_mode="trunc"), "it crashes"),
    ],
    ids=["stated size", "size from data", "overflowing division"],
)
def test_a_harmful_graph_never_runs_here(extra, message, monkeypatch):
    if "crashes" in message and os.uname().machine != "x86_64":
        pytest.skip("the division traps only on x86")
    monkeypatch.setattr(_memory_limit, "_BYTES", 200 << 20)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    result = hw.convert(path := saved(extra))
    assert result.error is None
    assert message in " ".join(result.notes)
    with pytest.raises(ValueError, match=f"fails on example 1: {message}"):
        hw.convert(path, [(X,)])


def test_one_endless_op_is_stopped(monkeypatch):
    children, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: children.append(fork()) or children[-1])
    with pytest.raises(ValueError, match="may never end"):
        hw.convert(saved(lambda x: torch.eye(2048).matrix_power(1 << 62).sum()), time_limit=0.2)
    with pytest.raises(ProcessLookupError):
        os.kill(children[0], 0)


def test_an_honest_graph_runs_after_threads_have_started():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        torch.ones(1 << 20).sin()
        path = saved(lambda x: torch.ones(1 << 20).sin().mean())
        assert hw.convert(path, time_limit=60).error is not None
    finally:
        torch.set_num_threads(threads)
