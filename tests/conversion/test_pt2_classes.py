"""A `.pt2` file may take or return a class that the converting process lacks."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from program_files import PROGRAM, saved, unzipped, written
from torch import nn

import halfwise as hw


@dataclasses.dataclass
class Answer:
    scores: torch.Tensor
    both: tuple


torch.export.register_dataclass(Answer, serialized_type_name="present.Answer")


class Model(nn.Linear):
    def forward(self, x):
        x = x.scores if isinstance(x, Answer) else x
        return Answer(y := super().forward(x), (y + 1, y * 2))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lacking(*args):
    entries = unzipped(saved(torch.export.export(Model(16, 16), args)))
    return written(entries | {PROGRAM: entries[PROGRAM].replace(b"present.", b"absent.")})


def test_a_result_of_an_unknown_class_is_kept():
    x = torch.randn(4, 16)
    result = hw.convert(lacking(x))
    assert result.half_share == 1
    assert "'absent.Answer'" in result.notes[0]
    result.save("out.pt2")
    entries = unzipped(Path("out.pt2").read_bytes())
    assert "absent.Answer" in json.dumps(json.loads(entries[PROGRAM]))
    known = written(entries | {PROGRAM: entries[PROGRAM].replace(b"absent.", b"present.")})
    got = torch.export.load(known).module()(x)
    assert type(got) is Answer
    torch.testing.assert_close(vars(got), result.model(x))


def test_an_input_of_an_unknown_class_is_named():
    with pytest.raises(ValueError, match=r"takes a 'absent.Answer'.*pass torch.export.load"):
        hw.convert(lacking(Answer(torch.randn(4, 16), ())))


def test_a_class_is_not_built_from_a_recipe_in_the_file():
    built = []

    class Box(list):
        pass

    torch.utils._pytree.register_pytree_node(
        Box,
        lambda box: ([*box], {"call": "any.function"}),
        lambda items, recipe: built.append(recipe) or Box(items),
        serialized_type_name="present.Box",
    )

    class Boxed(nn.Linear):
        def forward(self, x):
            return Box([super().forward(x)])

    path = written(unzipped(saved(torch.export.export(Boxed(16, 16), (torch.randn(4, 16),)))))
    built.clear()
    assert hw.convert(path).half_share == 1
    assert not built
