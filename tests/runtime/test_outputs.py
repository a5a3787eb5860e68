"""`Policy(outputs=)`: which layers count as a model's outputs, and that they are not rounded."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise.runtime._output_layers import output_layers


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.values = nn.Linear(8, 8), nn.Linear(8, 8)
        self.heads = nn.ModuleDict({"box": mlp(), "kind": nn.Linear(8, 8)})
        self.blocks, self.body = nn.ModuleList([mlp(), mlp()]), mlp()
        self.rnn, self.words = nn.GRU(8, 8), nn.Embedding(8, 8)


class FirstRegistered(Parts):
    layers = "head"

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.rnn(x)[0]).view(x.size(0), -1).log_softmax(-1)


class ActorCritic(Parts):
    layers = "head values"

    def forward(self, x, target=None):
        h = checkpoint(self.body, x, use_reentrant=False)
        results = {"value": self.values(h).squeeze(-1)}
        if target is not None:
            return F.mse_loss(self.act(h), target)
        results["action"] = self.act(h)
        return results

    def act(self, h):
        return torch.tanh(self.head(h))


class Derived(ActorCritic):
    def forward(self, x):
        return super().forward(2 * x)


class ManyHeads(Parts):
    layers = "heads.box.2 heads.kind"

    def forward(self, x):
        h = self.body(x)
        return {name: head(h) for name, head in self.heads.items()}


class Variational(Parts):
    layers = "head blocks.1.2"

    def forward(self, x):
        mean = self.head(self.blocks[0](x))
        return self.blocks[-1](mean + torch.randn_like(mean)), mean


class Indexed(Parts):
    layers = "blocks.1.2"

    def forward(self, x):
        for number in range(2):
            x = self.blocks[number](x)
        return x


class Listed(Parts):
    layers = "head"

    def forward(self, x):
        first, last = self.body, self.head
        for part in first, last:
            x = part(x)
        return x


class Tied(Parts):
    layers = ""

    def forward(self, x):
        return self.body(x) @ self.words.weight.T


class Sampled(Parts):
    layers = "head values blocks.1.2"

    def forward(self, x):
        h = self.blocks[0](x)
        mean, spread = self.head(h), self.values(h).exp()
        copy = self.blocks[1](mean + spread * torch.randn_like(mean))
        return F.mse_loss(copy, x) + (mean**2 + spread).sum()


class Stream(Parts):
    layers = "head"

    def forward(self, x):
        states = [x := self.values(x)]
        for block in self.blocks:
            states.append(x := x + block(x))
        return self.head(x), states[-1].float(), states[0].float()


class Zipped(Parts):
    layers = "head values"

    def __init__(self):
        super().__init__()
        self.exits = [self.head, self.values]

    def forward(self, x):
        results = {}
        for number, (block, head) in enumerate(zip(self.blocks, self.exits, strict=True)):
            x = block(x)
            results[number] = head(x)
        return results


class Reversed(Parts):
    layers = "blocks.0.2"

    def forward(self, x):
        def as_function(block):
            return lambda *inputs: block(*inputs)

        for block in reversed(self.blocks):
            x = checkpoint(as_function(block), x, use_reentrant=False)
        return x


def classify(model, x):
    return model.last(model.body(x))


def logged(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Indirect(Parts):
    layers = "head"

    @property
    def last(self):
        return self.get_submodule("head")

    @logged
    def forward(self, x):
        try:
            self.logits = classify(self, x)
        except ValueError:
            return None
        return self.logits


class Matched(Parts):
    layers = "head values"

    def forward(self, x, task="act"):
        match task:
            case "act":
                results = map(self.head, [self.body(x)])
            case _:
                results = self.values(self.body(x))
        return [*results]


def similarity(left, right):
    return left @ right.T


class Similar(Parts):
    layers = ""

    def forward(self, x):
        return similarity(self.body(x), self.head(x))


class ContrastiveLoss(nn.Module):
    def forward(self, z):
        return similarity(z, z).logsumexp(-1).mean()


class Contrastive(Parts):
    layers = "blocks.0.2 loss"

    def __init__(self):
        super().__init__()
        self.loss = ContrastiveLoss()

    def forward(self, x):
        z = self.blocks[0](x)
        return self.loss(z), z


class Words(nn.Embedding):
    def attend(self, h):
        return F.linear(h, self.weight)


class Attending(Parts):
    layers = ""

    def __init__(self):
        super().__init__()
        self.words = Words(8, 8)

    def forward(self, x):
        return self.words.attend(self.body(x))


def paths(model):
    found = output_layers(model)
    return {path for path, module in model.named_modules() if module in found}


@pytest.mark.parametrize("kind", [*Parts.__subclasses__(), Derived])
def test_the_layers_that_give_the_results(kind, half):
    model, hidden = kind(), []
    assert paths(model) == {*kind.layers.split(" ")}
    hw.prepare(model, policy=half)
    for part in model.body[0], model.blocks[0][0]:
        part.register_forward_hook(lambda _, __, output: hidden.append(output.dtype))
    with hw.autocast(half):
        results = torch.utils._pytree.tree_leaves(model(torch.randn(4, 8)))
    assert {result.dtype for result in results} == {torch.float32}
    assert hidden == [half]


def test_models_in_a_container_and_without_source():
    assert paths(nn.ModuleDict({"g": mlp(), "d": mlp()})) == {"g.2", "d.2"}
    forward = eval("lambda self, x: self.b(self.a(x))")
    model = type("Typed", (nn.Module,), {"forward": forward})()
    model.a, model.b = mlp(), mlp()
    assert paths(model) == {"b.2"}
    assert paths(torch.fx.symbolic_trace(mlp())) == {"2"}


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("GPT2LMHeadModel", "lm_head"),
        ("LlamaForCausalLM", "lm_head"),
        ("BertForPreTraining", "cls.predictions.decoder cls.seq_relationship"),
        ("T5ForConditionalGeneration", "lm_head"),
        ("ResNetForImageClassification", "classifier.1"),
    ],
)
def test_transformers(name, layers):
    kind = getattr(pytest.importorskip("transformers"), name)
    with torch.device("meta"):
        assert paths(kind(kind.config_class())) == {*layers.split()}


@pytest.mark.parametrize(
    ("features", "fields", "is_wide"),
    [
        (4096, {}, True),
        (4097, {}, False),
        (4097, {"outputs": "float32"}, True),
        (8, {"outputs": "half"}, False),
        (8, {"strict": True}, False),
        (8, {"strict": True, "outputs": "float32"}, True),
        (8, {"modules": {"0": "half"}}, False),
        (8, {"weights": "master"}, True),
        (8, {"weights": "stochastic"}, True),
    ],
)
def test_which_are_wide(features, fields, is_wide, device):
    policy, x = hw.Policy("bfloat16", **fields), torch.randn(4, 8)
    model = hw.prepare(nn.Sequential(nn.Linear(8, features)), policy=policy)
    exact = F.linear(
        x.bfloat16().double(), model[0].weight.bfloat16().double(), model[0].bias.double()
    )
    for each in model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        with hw.autocast(policy):
            inside = each(x)
        assert inside.dtype == (torch.float32 if is_wide else torch.bfloat16)
        assert ((each(x) - exact).abs().max() < 1e-5) == is_wide


def test_the_field_is_saved_only_if_it_is_set(tmp_path):
    path, policy = tmp_path / "policy.toml", hw.Policy(outputs="FP32", modules={"a": "wide"})
    policy.save(path)
    assert hw.Policy.load(path) == policy != policy.replace(outputs="auto")
    assert "outputs='float32'" in repr(policy)
    hw.Policy().save(path)
    assert "outputs" not in path.read_text()


def test_the_loss_of_wide_logits_saves_no_second_tensor_of_their_size():
    model, target = hw.prepare(nn.Linear(8, 4096)), torch.arange(32)
    with hw.autocast():
        logits, saved = model(torch.randn(32, 8)), set()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(t) or t, lambda t: t):
            loss = F.cross_entropy(logits, target)
    assert {t.data_ptr() for t in saved if t.shape == logits.shape} == {logits.data_ptr()}
    exact = F.cross_entropy(logits.double(), target)
    pairs = [(each, *torch.autograd.grad(each, logits)) for each in (loss, exact)]
    torch.testing.assert_close(*pairs, rtol=1e-5, atol=0, check_dtype=False)
