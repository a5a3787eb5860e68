"""8-bit products on the CPU: speed, memory and error.

    python benchmarks/eight_bit.py [layer] [llama] [passes] [memory] [error] [finetune]

The first two need AVX512-VNNI. Without bfloat16 arithmetic, their peer is float32. To imitate such
a CPU, set ONEDNN_MAX_CPU_ISA=AVX512_CORE_VNNI and HALFWISE_CPU_PRODUCTS=widened.
"""

import copy
import functools
import pydoc_data.topics
import statistics
import time
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import transformers
import whole_error
from models import Task
from steps import our_step, stock_step
from timing import Row, chosen, compare, race, show, speed_up
from torch import nn

import halfwise as hw
from halfwise._compat import torch_kernels
from halfwise._core import has_arithmetic
from halfwise.kernels.eight_bit import quantise, sum_squares
from halfwise.ops import _eight_bit, cpu_multiplies

INT8, HALF = hw.Policy(products="int8"), hw.Policy()
HAS_HALF = cpu_multiplies(torch.bfloat16)
SHAPES = (2048, 2048, 2048), (512, 768, 3072), (512, 768, 768), (512, 512, 512)
LLAMA, LLAMA_TITLE = (1024, 4, (4, 512), 4096), "1,024-wide Llama, 4 x 512 tokens"


def layer_pass(shape: tuple[int, int, int], policy: hw.Policy | None) -> Callable[[], None]:
    tokens, inputs, outputs = shape
    dtype, layer = policy.dtype if policy else torch.float32, nn.Linear(inputs, outputs)
    x = torch.randn(tokens, inputs, dtype=dtype, requires_grad=True)
    grad, forward = torch.randn(tokens, outputs, dtype=dtype), layer.forward
    forward = hw.autocast(policy)(forward) if policy else forward
    return lambda: torch.autograd.grad(forward(x), (x, *layer.parameters()), grad) and None


def share_in_products(run: Callable[[], None]) -> float:
    def timed(*args: torch.Tensor, original=torch_kernels.int_mm, **kwargs: torch.Tensor):
        start = time.perf_counter()
        result = original(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return result

    shares = []
    with mock.patch.object(torch_kernels, "int_mm", timed):
        for _ in range(15):
            seconds, start = [], time.perf_counter()
            run()
            shares.append(sum(seconds) / (time.perf_counter() - start))
    return statistics.median(shares)


def layer() -> Iterator[Row]:
    peers = {"float32": (None, 2.5)} | ({"bfloat16": (HALF, 1.35)} if HAS_HALF else {})
    for shape in SHAPES:
        work, ours = "linear, {:,} x {:,} x {:,}".format(*shape), layer_pass(shape, INT8)
        is_large = shape == SHAPES[0]
        for peer, (policy, target) in peers.items():
            seconds = race({"ours": ours, "theirs": layer_pass(shape, policy)}, rounds=11)
            yield work, peer, speed_up(*seconds.values()), target if is_large else None
        if is_large:
            yield f"{work}: time in products", "all its time", share_in_products(ours), 0.8


def passes() -> Iterator[Row]:
    """Time each pass over an operand of the large layer against a copy of that operand."""
    factors, direction = torch.rand(2048) + 0.5, torch.full((2048,), 2048**-0.5)
    for name, dtype in ("activations", torch.bfloat16), ("weight", torch.float32):
        x = torch.randn(2048, 2048, dtype=dtype)
        a_copy = functools.partial(torch.empty_like(x).copy_, x)
        for work, run in {
            "sums of squares": functools.partial(sum_squares, x),
            "quantising rows": functools.partial(quantise, x, torch.int8, factors, direction),
            "quantising columns": functools.partial(quantise, x.t(), torch.int8, factors),
        }.items():
            yield f"2,048 x 2,048 {name}: {work}", "a copy", compare(run, a_copy, 31), 0.33


def wide_llama(width: int, layers: int, tokens: tuple[int, int], vocabulary: int) -> Task:
    """The vocabulary is small, so that these few layers have the share that many would."""
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
    )
    ids = torch.randint(config.vocab_size, tokens)
    model = transformers.LlamaForCausalLM(config)
    return model, lambda model: model(ids, labels=ids, use_cache=False).loss


def saved_bytes(task: Task, policy: hw.Policy) -> int:
    """Return the memory that a forward pass keeps for backward, apart from the parameters."""
    model, sizes = hw.prepare(copy.deepcopy(task[0]), policy=policy), {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        task[1](model)
    weights = {weight.data_ptr() for weight in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


def memory() -> Iterator[Row]:
    task = wide_llama(*LLAMA)
    ratio = saved_bytes(task, HALF) / saved_bytes(task, INT8)
    yield f"{LLAMA_TITLE}: saved for backward", "bfloat16", ratio, 1 / 0.8


def llama() -> Iterator[Row]:
    model, loss_of = wide_llama(*LLAMA)
    twin = copy.deepcopy(model)
    theirs = our_step(twin, loss_of, HALF) if HAS_HALF else stock_step(twin, loss_of, torch.float32)
    seconds = race({"ours": our_step(model, loss_of, INT8), "theirs": theirs}, rounds=5, warm_up=1)
    peer, target = ("bfloat16", 1.15) if HAS_HALF else ("float32", 1.5)
    yield f"{LLAMA_TITLE}: step", peer, speed_up(*seconds.values()), target


def error() -> Iterator[Row]:
    policies = {"int8": INT8.replace(outputs="float32")}
    for title, source in whole_error.MODELS.items():
        # These batches are so small that some layers would stay half, and flatter the result.
        with mock.patch.object(_eight_bit, "_ON_CPU", _eight_bit._ON_CPU._replace(volume=0)):
            (_, theirs), (_, ours) = whole_error.errors(*source, policies)
        for measure, a, b in zip(("KL divergence", "gradient error"), theirs, ours, strict=True):
            yield f"{title}: {measure}", "autocast", a / b, 0.4


def final_loss(policy: hw.Policy, steps: int = 300) -> float:
    """Fine-tune distilgpt2 without dropout, and return its loss on held-out text."""
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    # Topics quote each other, which would put training text in the held-out part.
    topics = pydoc_data.topics.topics.values()
    text = "\n".join(dict.fromkeys(" ".join(p.split()) for t in topics for p in t.split("\n\n")))
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    rows = ids[: len(ids) // 64 * 64].view(-1, 64)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    model, optimizer = hw.prepare(model, optimizer, policy=policy, max_grad_norm=1.0)
    for batch in rows[32 : 32 + 3 * steps].view(steps, 3, 64):  # Enough for every layer.
        optimizer.backward(model(batch, labels=batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return statistics.fmean(model(b, labels=b).loss.item() for b in rows[:32].split(4))


def finetune() -> Iterator[Row]:
    ours, exact = final_loss(INT8), final_loss(hw.Policy("float32"))
    work = f"distilgpt2, 300 steps: held-out loss {ours:.4f}"
    yield work, f"float32's {exact:.4f}", min(exact / ours, ours / exact), 0.995


if __name__ == "__main__":
    torch.manual_seed(0)
    parts = chosen(layer, llama, passes, memory, error, finetune)
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads\n")
    if not has_arithmetic(torch.device("cpu"), torch.int8):
        print("This CPU has no AVX512-VNNI, so no layer or step is timed.\n")
        parts = [part for part in parts if part not in (layer, llama)]
    if parts:
        show(row for part in parts for row in part())
