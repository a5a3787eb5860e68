"""The LoRA example, on a tiny model that is made here."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SCRIPT = str(Path(__file__).parents[2] / "examples" / "lora.py")
WORDS = ["end", "who", "what", "are", "you", "a", "parrot", ":"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "end"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }} :"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="end", chat_template=template
    )
    tokenizer.save_pretrained("tiny")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=8, num_hidden_layers=1, eos_token_id=0, initializer_range=0.2, **sizes
    )
    LlamaForCausalLM(config).save_pretrained("tiny")
    rows = [{"prompt": prompt, "completion": "a parrot"} for prompt in ["what", "who are you"] * 4]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("bad.jsonl").write_text('\n{"prompt": "who"}')

    def run(line):
        monkeypatch.setattr(sys, "argv", [SCRIPT, "--model", "tiny", *line.split()])
        runpy.run_path(SCRIPT, run_name="__main__")
        return capsys.readouterr().out

    return run


def test_it_learns_and_saves_float32_adapters(run):
    text = run("rows.jsonl --steps 12 --learning-rate 0.02")
    before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", text).groups())
    assert after < before / 4
    assert "> who are you\na parrot\n" in text
    for weight in load_file("adapters/adapter_model.safetensors").values():
        assert not torch.equal(weight, weight.bfloat16().to(weight.dtype))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.jsonl", "No such file"),
        ("bad.jsonl", "line 2: it needs"),
        ("rows.jsonl --length 2", "Raise --length"),
    ],
)
def test_bad_input_is_explained(run, line, message, capsys):
    with pytest.raises(SystemExit) as stop:
        run(line)
    assert message in f"{stop.value} {capsys.readouterr().err.splitlines()[-1:]}"
