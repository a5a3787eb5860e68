"""Kernels and whole steps on a CUDA device. It downloads nothing: the models start at random."""

import copy
from collections.abc import Callable, Iterator

import host
import models
import torch
import torch.nn.functional as F
from steps import our_step, stock_step
from timing import Row, compare, race, show, speed_up

import halfwise as hw

HALF = torch.bfloat16


def queued(work: Callable[[], object], times: int = 4) -> Callable[[], None]:
    """Repeat the work before waiting, so that the host runs ahead as it does in training."""

    def run() -> None:
        for _ in range(times):
            work()
        torch.cuda.synchronize()

    return run


def embedding() -> Iterator[Row]:
    table = torch.randn(50_257, 768, dtype=HALF, device="cuda", requires_grad=True)
    for count, skew in (16_384, 8), (1 << 20, 1), (1 << 20, 200):
        index = (torch.rand(count, device="cuda") ** skew * 50_256).long()
        ours, stock = hw.functional.embedding(index, table), F.embedding(index, table)

        def backward(output: torch.Tensor) -> Callable[[], None]:
            return queued(lambda: torch.autograd.grad(output, table, output, retain_graph=True))

        share = (index == 0).float().mean()
        work = f"embedding gradient, {count:,} indices, {share:.0%} to one row"
        yield work, "stock half kernel", compare(backward(ours), backward(stock)), None


def cross_entropy() -> Iterator[Row]:
    logits = torch.randn(16_384, 50_257, dtype=HALF, device="cuda", requires_grad=True)
    target = torch.randint(50_257, (16_384,), device="cuda")

    def under(autocast: Callable) -> Callable[[], None]:
        loss = autocast(F.cross_entropy)
        return queued(lambda: torch.autograd.grad(loss(logits, target), logits))

    ratio = compare(under(hw.autocast(HALF)), under(torch.autocast("cuda", HALF)))
    yield "cross-entropy, 16,384 x 50,257", "autocast", ratio, None


MODELS = {
    "6-layer GPT-2, 16 x 1,024 tokens": lambda: models.gpt2(16, 1024, is_pretrained=False),
    "6-layer GPT-2, 4 x 128 tokens": lambda: models.gpt2(is_pretrained=False),
    "BERT, 128 x 128 tokens": lambda: models.bert(128),
    "ViT, 128 images": lambda: models.vit(128),
    "ResNet-18, 256 images": lambda: models.resnet(256),
    "LSTM, 128 x 200 tokens, 512 wide": lambda: models.lstm(128, 200, 512),
}


def whole_steps() -> Iterator[Row]:
    for name, make in MODELS.items():
        with torch.device("cuda"):
            model, loss_of = make()
        steps = {"autocast": stock_step(copy.deepcopy(model).cuda(), loss_of, HALF)}
        for weights in "float32", "master":
            policy = hw.Policy(HALF, weights=weights)
            steps[weights] = our_step(copy.deepcopy(model).cuda(), loss_of, policy)
        seconds = race({key: queued(step) for key, step in steps.items()}, rounds=5, warm_up=1)
        for weights in "float32", "master":
            ratio = speed_up(seconds[weights], seconds["autocast"])
            yield f"{name}, {weights} weights", "autocast", ratio, None


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """Return a function that replays the step from a CUDA graph."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda step=step: graph.replay()  # The step holds the weights and their state.


def cuda_graphs() -> Iterator[Row]:
    with torch.device("cuda"):
        model, tokens = host.Decoder(256), torch.randint(64, (32, 24))

    def loss_of(model: torch.nn.Module) -> torch.Tensor:
        return F.cross_entropy(model(tokens), tokens)

    ours = captured(our_step(copy.deepcopy(model), loss_of, hw.Policy(HALF)))
    peers = {
        "autocast": stock_step(copy.deepcopy(model), loss_of, HALF),
        "autocast in a CUDA graph": captured(stock_step(model, loss_of, HALF, is_captured=True)),
    }
    for peer, step in peers.items():
        ratio = compare(queued(ours), queued(step))
        yield "recurrent decoder, 32 x 24 tokens, in a CUDA graph", peer, ratio, 0.95


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    for benchmark in embedding, cross_entropy, whole_steps, cuda_graphs:
        yield from benchmark()


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device, and a PyTorch built for it.")
    print(f"PyTorch {torch.__version__}, {torch.cuda.get_device_name()}\n")
    show(rows())
