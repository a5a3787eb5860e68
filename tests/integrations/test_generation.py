"""Generation casts each weight once, and keeps its keys and values in half."""

import collections
import contextlib
import copy
import inspect
import pickle
import weakref

import pytest
import torch
import transformers
from frameworks import Record, language_model, llama
from rounding import roundings
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import halfwise as hw
from halfwise import kernels

pytestmark = pytest.mark.tiny
MODELS = {"llama": llama, "gpt2": lambda: language_model().eval()}
PROMPT = torch.tensor([[3, 4, 5]])


def generate(model, **options):
    options = {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0} | options
    return model.generate(PROMPT.to(model.device), min_new_tokens=4, max_new_tokens=4, **options)


class Casts(TorchDispatchMode):
    """Counts the casts of each weight, and holds none of them."""

    def __init__(self, model):
        super().__init__()
        self.names = {w.untyped_storage(): name for name, w in model.named_parameters()}
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.__name__.split(".")[0]
        if name in ("to", "_to_copy", "copy_", "_foreach_copy_"):
            for source in args[1] if name == "_foreach_copy_" else [args[name == "copy_"]]:
                if result is not source and (weight := self.names.get(source.untyped_storage())):
                    self.counts[weight] += 1
        return result


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("weights", ["float32", "master"])
@pytest.mark.parametrize("how", ["generate", "block", "inference mode", "loop", "unprepared"])
def test_each_weight_is_cast_once(how, weights, name, device):
    model, policy = MODELS[name](), hw.Policy(weights=weights)
    if how != "unprepared":
        hw.prepare(model, policy=policy)(PROMPT.to(device))
    with (
        Casts(model) as casts,
        torch.inference_mode() if how == "inference mode" else torch.no_grad(),
        hw.autocast(policy) if how in ("block", "loop", "unprepared") else contextlib.nullcontext(),
    ):
        for _ in range(3 if how == "loop" else 0):
            model(PROMPT.to(device))
        if how != "loop":
            generate(model)
    assert set(casts.counts.values()) == {1} or (weights == "master" and not casts.counts)


@pytest.mark.parametrize("name", MODELS)
def test_held_copies_change_no_bit_and_no_type(name):
    model = hw.prepare(MODELS[name]())
    found = generate(model, output_hidden_states=True)
    del model.generate
    wanted = generate(model, output_hidden_states=True)
    for key in "logits", "hidden_states":
        torch.testing.assert_close(found[key], wanted[key], rtol=0, atol=0)


def test_a_callback_keeps_its_types_and_may_write_weights():
    model = hw.prepare(llama())

    def processor(ids, scores):
        assert (scores @ scores.t()).dtype == torch.float32
        model.lm_head.weight.data.zero_()
        return scores

    logits = generate(model, logits_processor=[processor]).logits
    assert [bool(each.any()) for each in logits] == [True, False, False, False]


def cache_types(result):
    return {t.dtype for layer in result.cache.layers for t in (layer.keys, layer.values)}


def gemma():
    sizes = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 8, "head_dim": 8}
    config = transformers.Gemma2Config(num_hidden_layers=2, sliding_window=4, **sizes)
    return transformers.Gemma2ForCausalLM(config).eval()


@pytest.mark.parametrize("make", [llama, gemma])
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_the_cache_is_half_and_attention_reads_the_same_bits(kind, make, half):
    model = hw.prepare(make(), policy=half)
    found = generate(model, cache_implementation=kind)
    assert cache_types(found) == {half}
    for layer in model.model.layers:
        del layer.self_attn.forward
    wanted = generate(model, cache_implementation=kind)
    assert torch.float32 in cache_types(wanted)
    torch.testing.assert_close(found.logits, wanted.logits, rtol=0, atol=0)


@pytest.mark.parametrize(
    "policy",
    [
        hw.Policy("float32"),
        hw.Policy(modules={"*.self_attn": "float32"}),
        hw.Policy(ops={"scaled_dot_product_attention": "float32"}),
    ],
)
def test_float32_attention_keeps_float32_keys(policy):
    result = generate(hw.prepare(llama(), policy=policy))
    assert result.cache.layers[0].keys.dtype == torch.float32


def test_an_island_and_a_float32_policy_give_stock_bits():
    wanted = generate(llama()).logits
    with torch.autocast("cpu", enabled=False):
        in_island = generate(hw.prepare(llama())).logits
    for found in in_island, generate(hw.prepare(llama(), policy="float32")).logits:
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_compiled_attention_fills_a_half_cache():
    layer = hw.prepare(llama()).model.layers[0].self_attn
    cache, x, angles = transformers.DynamicCache(), torch.randn(1, 3, 32), torch.ones(2, 1, 3, 8)
    attend = torch.compile(
        lambda: layer(x, [*angles], cache=cache), backend="eager", fullgraph=True
    )
    with torch.no_grad():
        attend()
    assert cache.layers[0].keys.dtype == torch.bfloat16


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_generate_belongs_to_its_model(clone):
    stock = llama()
    model = clone(hw.prepare(copy.deepcopy(stock)))
    assert inspect.signature(model.generate) == inspect.signature(stock.generate)
    model.lm_head.weight.data.zero_()
    assert not generate(model).logits[0].any()
    assert b"halfwise" not in pickle.dumps(hw.unprepare(clone(model)))
    weight = weakref.ref(model.lm_head.weight)
    del model
    assert weight() is None


@pytest.mark.skipif(kernels.active() not in ("avx512", "avx2"), reason="It is for these alone.")
@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_a_few_rows_run_our_kernel_with_the_same_bits_on_every_path(strict, flips, half):
    layer = nn.Linear(256, 300) if flips else transformers.pytorch_utils.Conv1D(300, 256)
    x, bias = torch.randn(2, 3, 256), layer.bias.data.normal_()
    matrix = (layer.weight.t() if flips else layer.weight).detach().to(half).double()
    exact = x.to(half).double() @ matrix + bias.to(half).double()
    hw.prepare(layer, policy=hw.Policy(half, strict=strict, outputs="half"))
    with torch.no_grad():
        with Record() as seen:
            first = layer(x)
        with hw.autocast(half):
            others = [layer(x).float() for _ in range(2)]
        assert all(torch.equal(each, first) for each in [*others, layer(x), layer(x)])
    assert seen.kernels == ["few_rows"]
    assert roundings(first, exact, half) < 1.1
