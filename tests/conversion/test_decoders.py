"""Transformers' decoders convert with their caches, and generate as the original does."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import halfwise as hw

transformers = pytest.importorskip("transformers")
slow = pytest.mark.slow


def decoder(kind="llama", **changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def ids(*shape):
    return torch.randint(3, 32, shape)


def empty(model, is_static=False):
    if is_static:
        return transformers.StaticCache(model.config, 16)
    return transformers.DynamicCache(config=model.config)


def check_generation(model, converted, is_static=False):
    """The caches are updated in place. The batch, the padding and the lengths are unseen."""
    own, exact = empty(model, is_static), empty(model, is_static)
    tokens, mask = ids(3, 3), torch.tensor([[0, 1, 1], [1, 1, 1], [1, 1, 1]])
    for _ in range(8):
        given = {"input_ids": tokens} | ({} if is_static else {"attention_mask": mask})
        got, wanted = converted(**given, cache=own), model(**given, cache=exact).logits[:, -1]
        assert (got.logits[:, -1] - wanted).norm() < 5e-3 * wanted.norm()
        assert got.cache is own
        tokens, mask = wanted.argmax(-1, keepdim=True), torch.cat([mask, mask[:, -1:]], 1)
    assert own.layers[-1].keys.dtype == own.layers[-1].values.dtype == torch.float16


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mistral", {"sliding_window": 4}),
        pytest.param("gpt2", {"bos_token_id": 0, "eos_token_id": 0}, marks=slow),
        pytest.param("opt", {"ffn_dim": 32, "word_embed_proj_dim": 32}, marks=slow),
        pytest.param("mixtral", {}, marks=slow),
        pytest.param(
            "lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, marks=slow
        ),
    ],
)
def test_a_dynamic_cache(kind, changes):
    model = decoder(kind, **changes)
    size = 2 if kind == "lfm2" else 1  # It takes other paths for a size of 1.
    cache, mask = model(ids(size, 6)).cache, torch.ones(size, 6 + size, dtype=torch.long)
    first = {"input_ids": ids(size, 4), "attention_mask": mask[:, :4]}
    later = {"input_ids": ids(size, size), "attention_mask": mask}
    result = hw.convert(model, [later | {"cache": cache}, first])
    assert (cache.get_seq_length(), cache.layers[-1].keys.dtype) == (6, torch.float32)
    assert "refuses" not in str(result)
    check_generation(model, result.model)


@pytest.mark.parametrize("kind", ["llama", pytest.param("gemma2", marks=slow)])
def test_a_static_cache(kind):
    model = decoder(kind, sliding_window=4, num_hidden_layers=2) if kind == "gemma2" else decoder()
    result = hw.convert(model, [{"input_ids": ids(2, 4), "cache": empty(model, True)}])
    check_generation(model, result.model, is_static=True)


def test_a_program_with_a_static_cache(tmp_path):
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    model, tokens = decoder(), ids(1, 5)
    model.generation_config.cache_implementation = "static"
    calls = [
        {"input_ids": tokens[:, [at]], "cache_position": torch.tensor([at])} for at in range(5)
    ]
    program = torch.export.export(TorchExportableModuleWithStaticCache(model, 1, 8), (), calls[0])
    torch.export.save(program, tmp_path / "in.pt2")
    hw.convert(tmp_path / "in.pt2", calls[:1]).save(tmp_path / "out.pt2")
    loaded = torch.export.load(tmp_path / "out.pt2").module()
    got = torch.cat([loaded(**call) for call in calls], 1)
    torch.testing.assert_close(got, model(tokens).logits, atol=1e-2, rtol=0)
    assert [b.dtype for b in loaded.buffers() if b.ndim == 4] == [torch.float16] * 2


@slow
def test_an_encoder_and_decoder():
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=32, d_model=32, d_kv=8, d_ff=32, num_layers=1)
    model = transformers.T5ForConditionalGeneration(config).eval().requires_grad_(False)
    first = {"input_ids": ids(2, 7), "decoder_input_ids": ids(2, 3)}
    wanted = model(**first)
    later = {"encoder_outputs": (wanted.encoder_last_hidden_state,), "decoder_input_ids": ids(2, 1)}
    got = hw.convert(model, [first]).model(**first)
    step = hw.convert(model, [later | {"cache": wanted.cache}]).model
    assert got.cache.cross_attention_cache.layers[0].keys.dtype == torch.float16
    for _ in range(3):
        pair = step(**later, cache=got.cache), model(**later, cache=wanted.cache)
        torch.testing.assert_close(pair[0].logits, pair[1].logits, atol=1e-2, rtol=0)
    with pytest.raises(ValueError, match="already holds the encoder's keys"):
        step(**later)


def test_a_cache_that_a_program_could_not_update():
    class Logits(nn.Sequential):
        def forward(self, tokens, cache):
            return self[0](tokens, cache=cache).logits

    class Counting(transformers.DynamicLayer):
        seen = 0

        def update(self, *args, **kwargs):
            self.seen += 1
            return super().update(*args, **kwargs)

    model = decoder()
    with pytest.raises(ValueError, match="does not return it"):
        hw.convert(Logits(model), [(ids(2, 3), empty(model))])
    cache = model(ids(2, 3), cache=transformers.Cache([Counting()])).cache
    for each in copy.deepcopy(cache), transformers.Cache([Counting()]):
        with pytest.raises(ValueError, match="Counting in the cache counts its tokens in Python"):
            hw.convert(model, [{"input_ids": ids(2, 1), "cache": each}])


REGISTERED = """
import sys, torch, halfwise
from transformers.integrations.executorch import register_dynamic_cache_export_support

register_dynamic_cache_export_support()
model, tokens = torch.load(sys.argv[1], weights_only=False), torch.randint(32, (2, 9))
cache = model(tokens[:, :5]).cache
result = halfwise.convert(model, [{"input_ids": tokens[:, 5:6], "past_key_values": cache}])
result.save(sys.argv[1] + "2")
cache = result.model(input_ids=tokens[:, 5:6], past_key_values=cache).cache
got = torch.export.load(sys.argv[1] + "2").module()(input_ids=tokens[:, 6:], past_key_values=cache)
assert got.cache.layers[0].keys.dtype == torch.float16
torch.testing.assert_close(got.logits, model(tokens).logits[:, 6:], atol=1e-2, rtol=0)
"""


@slow
def test_a_registered_cache_keeps_its_class(tmp_path):
    torch.save(decoder(), tmp_path / "m.pt")
    command = [sys.executable, "-c", REGISTERED, tmp_path / "m.pt"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
