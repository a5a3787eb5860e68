"""Matching module patterns: the results of trying each on every path, at a linear cost."""

import cProfile
import pstats
import random
import warnings
from fnmatch import fnmatchcase

import pytest
import torch
from torch import nn

import halfwise as hw
from halfwise._core._errors import suggest
from halfwise.policy._module_patterns import ModulePatterns, unmatched_modules
from halfwise.policy._rules import enclosing, specificity

PARTS = "a", "b", "ab", "1", "11", "[", "]", "!", "a[1]", "*"
PIECES = *PARTS, ".", ".", ".", "*", "*", "?", "[ab]", "[!a]", "[]a]", "[!]]", "[[]", "[.]", "[b-a]"


def rule_by_trying_all(modules, path):
    ranked = []
    for pattern in modules:
        depths = [d for d, name in enumerate(enclosing(path)) if fnmatchcase(name, pattern)]
        if depths:
            ranked.append((depths[0], specificity(pattern), pattern))
    return modules[max(ranked)[-1]] if ranked else None


def drawn_pattern(draw, paths):
    if draw.random() < 0.3:
        return "".join(draw.choices(PIECES, k=draw.randrange(5)))
    text = draw.choice(paths)
    for _ in range(draw.randrange(3)):
        start = draw.randint(0, len(text))
        text = text[:start] + draw.choice(PIECES) + text[start + draw.randrange(4) :]
    return text


def test_the_results_are_those_of_trying_every_pattern():
    draw = random.Random(0)
    for _ in range(500):
        paths = [".".join(draw.choices(PARTS, k=draw.randrange(5))) for _ in range(10)]
        # Each pattern has a rule of its own, which shows the one that won.
        modules = {drawn_pattern(draw, paths): str(number) for number in range(14)}
        patterns = ModulePatterns(modules)
        for path in paths:
            assert patterns.rule(path) == rule_by_trying_all(modules, path), (modules, path)
        assert unmatched_modules(modules, paths) == [
            f"The policy's module pattern {pattern!r} matches no module.{suggest(pattern, paths)}"
            for pattern in modules
            if not any(fnmatchcase(path, pattern) for path in paths)
        ]


def test_each_of_many_misspelled_patterns_gets_its_suggestion():
    paths = [f"blocks.{i}.{name}" for i in range(60) for name in ("fc", "norm")]
    messages = unmatched_modules({f"block.{i}.norm": "half" for i in range(60)}, paths)
    assert [m.split("Did you mean ")[1] for m in messages] == [f"{p!r}?" for p in paths[1::2]]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(2, 2), nn.LayerNorm(2)

    def forward(self, x):
        return self.norm(self.fc(x))


def run_under_autocast(model, policy):
    with hw.autocast(policy):
        model(torch.ones(2))


@pytest.mark.parametrize("use", [lambda m, p: hw.prepare(m, policy=p), run_under_autocast])
@pytest.mark.parametrize(
    "pattern",
    ["0.blocks.{}.fc", "0.blocks.{}.*", "*.blocks.{}.norm", "*s.{}.*.[wn]orm", "0.block.{}.fc"],
)
def test_ten_times_the_layers_and_rules_make_about_ten_times_the_calls(use, pattern):
    def calls(layers):
        body = nn.Sequential()
        body.blocks = nn.Sequential(*(Block() for _ in range(layers)))
        policy = hw.Policy(modules={pattern.format(i): "float32" for i in range(layers)})
        with warnings.catch_warnings(action="ignore"), cProfile.Profile() as profile:
            use(nn.Sequential(body), policy)
        return pstats.Stats(profile).total_calls

    calls(200)  # This fills the caches, such as that of compiled globs, for both sizes.
    assert calls(200) < 13 * calls(20)
