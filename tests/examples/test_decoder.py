"""The example that converts a decoder, and the one that generates from its file."""

import runpy
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_the_saved_file_generates_float32s_tokens(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(str(EXAMPLES / "decoder.py"))
    words = dict.fromkeys(["unknown", *" ".join(example["UNSEEN"]).split()])
    split = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "unknown"))
    split.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=split).save_pretrained("tiny")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(words), num_hidden_layers=1, initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained("tiny")

    assert example["main"](["--model", "tiny", "--out", "out"]) >= 9
    assert "of 10 inputs" in capsys.readouterr().out
