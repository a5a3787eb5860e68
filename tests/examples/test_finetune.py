"""The fine-tuning example, on a tiny model that is made here."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from frameworks import language_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

SCRIPT = str(Path(__file__).parents[2] / "examples" / "finetune.py")
WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "dog"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "the"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("tiny")
    language_model().save_pretrained("tiny")
    Path("text.txt").write_text(" ".join(WORDS * 40))

    def run(line):
        usual = "--model tiny --length 12 --steps 12 --learning-rate 0.02"
        monkeypatch.setattr(sys, "argv", [SCRIPT, *usual.split(), *line.split()])
        runpy.run_path(SCRIPT, run_name="__main__")
        found = re.search(r"perplexity: (\S+) before, (\S+) after", capsys.readouterr().out)
        return [*map(float, found.groups())]

    return run


@pytest.mark.parametrize("options", ["", "--dtype float16", "--dtype float32"])
def test_it_learns_and_saves_float32_weights(run, options):
    before, after = run(f"text.txt {options}")
    assert after < before / 4
    weight = AutoModelForCausalLM.from_pretrained("finetuned").lm_head.weight
    assert weight.dtype == torch.float32
    assert not torch.equal(weight, weight.half().float())


def test_it_resumes(run):
    run("text.txt --steps 6")
    assert run("text.txt --steps 7 --resume --learning-rate 0")[1] < 60


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.txt", "No such file"),
        ("text.txt --length 200", "under 400 tokens"),
        ("text.txt --resume", "no checkpoint"),
        ("text.txt --length 64", "at most 32"),
        ("text.txt --dtype float16 --weights stochastic", "bfloat16"),
    ],
)
def test_bad_input_is_explained(run, line, message, capsys):
    with pytest.raises(SystemExit) as stop:
        run(line)
    assert message in f"{stop.value} {capsys.readouterr().err.splitlines()[-1:]}"
