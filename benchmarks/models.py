"""The models whose training steps are timed. Each comes with a function that gives its loss."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import nn

Loss = Callable[[nn.Module], torch.Tensor]
Task = tuple[nn.Module, Loss]

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()


def gpt2(batch: int = 4, length: int = 128, is_pretrained: bool = True) -> Task:
    if is_pretrained:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    tokens = torch.randint(50_257, (batch, length + 1))

    def loss_of(model: nn.Module) -> torch.Tensor:
        logits = model(tokens[:, :-1], use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    return model.train(), loss_of


def llama(batch: int = 4, length: int = 128, layers: int = 8, width: int = 576) -> Task:
    """SmolLM2-135M's shape, with 8 of its 30 layers."""
    config = transformers.LlamaConfig(
        vocab_size=49_152,
        hidden_size=width,
        intermediate_size=width * 8 // 3,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config)
    tokens = torch.randint(config.vocab_size, (batch, length))
    return model, lambda model: model(tokens, labels=tokens, use_cache=False).loss


def bert(batch: int = 4) -> Task:
    model = transformers.BertForMaskedLM(transformers.BertConfig())
    tokens = torch.randint(1000, 30_522, (batch, 128))
    is_masked = torch.rand(tokens.shape) < 0.15
    inputs, labels = tokens.masked_fill(is_masked, 103), tokens.masked_fill(~is_masked, -100)
    is_real = torch.arange(128) < torch.linspace(128, 96, batch)[:, None]
    return model, lambda model: model(inputs, attention_mask=is_real, labels=labels).loss


def vit(batch: int = 4, layout: torch.memory_format = torch.contiguous_format) -> Task:
    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
    return _on_images(model, batch, layout)


def resnet(batch: int = 16, layout: torch.memory_format = torch.channels_last) -> Task:
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    config = transformers.ResNetConfig(num_labels=1000, **sizes)
    return _on_images(transformers.ResNetForImageClassification(config), batch, layout)


def _on_images(model: nn.Module, batch: int, layout: torch.memory_format) -> Task:
    images = torch.randn(batch, 3, 224, 224).contiguous(memory_format=layout)
    classes = torch.randint(1000, (batch,))
    model = model.to(memory_format=layout)
    return model, lambda model: F.cross_entropy(model(images).logits, classes)


class Tagger(nn.Module):
    def __init__(self, width: int, words: int) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True, dropout=0.1, bidirectional=True)
        self.tags = nn.Linear(2 * width, 50)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.tags(self.lstm(self.words(words))[0])


def lstm(batch: int = 32, length: int = 100, width: int = 256, words: int = 20_000) -> Task:
    text, tags = torch.randint(words, (batch, length)), torch.randint(50, (batch * length,))
    return Tagger(width, words), lambda model: F.cross_entropy(model(text).flatten(0, 1), tags)


@functools.cache
def _speech_example():
    path = Path(__file__).parent.parent / "examples" / "speech.py"
    spec = importlib.util.spec_from_file_location("speech", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def speech(batch: int = 16, frames: int = 400, width: int = 256) -> Task:
    example = _speech_example()
    # Without its leading `hw.Cast`, so that float32 and autocast can run it too.
    model = example.acoustic_model(30, "float32", width)[1:]
    features, letters = torch.randn(batch, example.BANDS, frames), torch.randint(1, 30, (batch, 40))
    lengths = [frames // example.STRIDE] * batch, [40] * batch

    def loss_of(model: nn.Module) -> torch.Tensor:
        return F.ctc_loss(model(features).permute(2, 0, 1).log_softmax(-1), letters, *lengths)

    return model, loss_of


class Recommender(nn.Module):
    """Eight tables of 50,000 x 64 under a small network. The last is looked up in bags."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(50_000, 64) for _ in range(7))
        self.history = nn.EmbeddingBag(50_000, 64)
        self.top = nn.Sequential(
            nn.Linear(8 * 64, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 1)
        )

    def forward(self, fields: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
        rows = [table(field) for table, field in zip(self.tables, fields, strict=True)]
        return self.top(torch.cat([*rows, self.history(history)], 1)).squeeze(1)


def recommender(batch: int = 4096) -> Task:
    # A few items get most of the clicks.
    fields, history = ((torch.rand(s) ** 4 * 49_999).long() for s in [(7, batch), (batch, 20)])
    clicks = torch.rand(batch).round()
    return Recommender(), lambda m: F.binary_cross_entropy_with_logits(m(fields, history), clicks)


MODELS: dict[str, Callable[[], Task]] = {
    "distilgpt2": gpt2,
    "Llama": llama,
    "BERT": bert,
    "ViT": vit,
    "ResNet-18": resnet,  # Channels-last is the faster layout for autocast.
    "LSTM": lstm,
    "speech": speech,
    "recommender": recommender,
}
