"""Converting real models, beside other converters. It downloads three models, about 460 MB.

Usage: python benchmarks/conversion.py [WORD]   # only the rows with this word in their name

Every error is on inputs that no converter saw, with real float16 rounding.
"""

import copy
import io
import json
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import torch
from prompts import SEEN
from torch import nn

import halfwise as hw

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from onnx_tools import in_real_half, loads_at_default_options, run

UNSEEN = [
    "A gentle breeze carried the smell of rain across the empty fields at dusk.",
    "def add(a, b): return a + b",
    "Summarise: the striker scored twice, but her team still lost the final on penalties.",
    "Yes.",
    "Water boils at a lower temperature on a mountain, because the air presses on it less.",
]
# Phonemes, as eSpeak writes them.
SPOKEN = [
    "ðə kəmˈɪɾi wɪl pˈʌblɪʃ ɪts fˈaɪndɪŋz ˌɑːn tˈuːzdeɪ.",  # noqa: RUF001
    "wˈaɪ ɪz ðə skˈaɪ blˈuː?",  # noqa: RUF001
    "ɐ dʒˈɛntəl bɹˈiːz kˈæɹid ðə smˈɛl ʌv ɹˈeɪn.",  # noqa: RUF001
    "wˈɔːɾɚ bˈɔɪlz æɾə lˈoʊɚ tˈɛmpɹɪtʃɚ ˌɑːn ɐ mˈaʊntɪn.",  # noqa: RUF001
    "həlˈoʊ wˈɜːld, ðɪs ɪz ɐ tˈɛst.",  # noqa: RUF001
    "ʃiː stˈɪl lˈɔst ðə fˈaɪnəl.",  # noqa: RUF001
    "pɹˈaɪsᵻz ɹˈoʊz ɪnðə jˈɪɹ tə mˈɑːɹtʃ.",  # noqa: RUF001
]
MOST_SECONDS = 120


class Case(NamedTuple):
    model: Any
    seen: list[dict[str, Any]]
    unseen: list[dict[str, Any]]
    most_error: float
    most_bytes: float = float("inf")
    least_share: float = 0.0


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(64, 128, 2, bidirectional=True), nn.Linear(256, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x)[0])


class Encoder(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.inner(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def as_onnx(case: Case) -> Case:
    file, names = io.BytesIO(), list(case.seen[0])
    args = tuple(map(torch.from_numpy, case.seen[0].values()))
    axes = {name: {0: "first", 1: "second"} for name in names}
    torch.onnx.export(case.model, args, file, input_names=names, dynamic_axes=axes, dynamo=False)
    return case._replace(model=onnx.load_from_string(file.getvalue()))


def tokens(name: str, texts: list[str]) -> list[dict[str, Any]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    return [dict(tokenizer(part, padding=True, return_tensors="np")) for part in (texts, texts[:1])]


def lstm() -> Case:
    torch.manual_seed(0)
    seen, *unseen = ([{"x": torch.randn(*s, 64).numpy()}] for s in ((20, 4), (57, 1), (3, 9)))
    return Case(Tagger().eval(), seen, [*unseen[0], *unseen[1]], 3e-3)


def minilm() -> Case:
    from huggingface_hub import hf_hub_download

    name = "Xenova/all-MiniLM-L6-v2"
    model = onnx.load(hf_hub_download(name, "onnx/model.onnx"))
    return Case(model, tokens(name, SEEN), tokens(name, UNSEEN), 3e-3, 46e6)


def flan_t5() -> Case:
    from transformers import T5EncoderModel

    name = "google/flan-t5-small"
    model = Encoder(T5EncoderModel.from_pretrained(name)).eval()
    return Case(model, tokens(name, SEEN), tokens(name, UNSEEN), 3e-3, 74e6, 0.95)


def piper() -> Case:
    from huggingface_hub import hf_hub_download

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model, config = (hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json"))
    ids = json.loads(Path(config).read_text())["phoneme_id_map"]

    def spoken(text: str) -> dict[str, Any]:
        row = [number for phoneme in f"^{text}" for number in (*ids[phoneme], 0)] + ids["$"]
        no_noise = np.array([0, 1, 0], np.float32)
        return {"input": np.array([row]), "input_lengths": np.array([len(row)]), "scales": no_noise}

    calls = [spoken(text) for text in SPOKEN]
    return Case(onnx.load(model), calls[:2], calls[2:], 2e-2, 0.6 * Path(model).stat().st_size)


CASES: dict[str, Callable[[], Case]] = {
    "LSTM, module": lstm,
    "LSTM, ONNX": lambda: as_onnx(lstm()),
    "MiniLM, ONNX": minilm,
    "flan-t5 encoder, module": flan_t5,
    "flan-t5 encoder, ONNX": lambda: as_onnx(flan_t5()),
    "Piper, ONNX": piper,
}


def peers(model: Any) -> Iterator[tuple[str, Callable[[], Any]]]:
    if isinstance(model, nn.Module):
        yield "`.half()`", lambda: copy.deepcopy(model).half()
        return
    from onnxruntime.transformers.float16 import convert_float_to_float16

    def converted() -> onnx.ModelProto:
        result = ir.from_proto(convert_float_to_float16(copy.deepcopy(model), keep_io_types=True))
        result.graph.sort()
        return ir.to_proto(result)

    yield "ONNX Runtime", converted


def outputs(model: Any, call: dict[str, Any]) -> list[Any]:
    if not isinstance(model, nn.Module):
        return run(model, call)
    floats = {p.dtype for p in model.parameters()} if type(model) is Tagger else {torch.float32}
    given = {name: torch.from_numpy(array) for name, array in call.items()}
    given = {name: t.to(*floats) if t.is_floating_point() else t for name, t in given.items()}
    with torch.no_grad():
        return [model(**given).double().numpy()]


def score(case: Case, model: Any) -> tuple[int, float, str]:
    """Return the size, the worst error, and what went wrong."""
    if isinstance(model, nn.Module):
        size, fault = sum(t.nbytes for t in (*model.parameters(), *model.buffers())), ""
    else:
        size = model.ByteSize()
        try:
            onnx.checker.check_model(model, full_check=True)
        except Exception:
            return size, float("inf"), "fails the checker"
        fault = "" if loads_at_default_options(model) else "does not load"
        model = in_real_half(model)
    errors = []
    for call in case.unseen:
        for got, wanted in zip(outputs(model, call), outputs(case.model, call), strict=True):
            if got.shape != wanted.shape:
                return size, float("inf"), fault or "the length changes"
            errors.append(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))
    return size, float(np.max(errors)), fault


def main(word: str = "") -> bool:
    print("| model | converter | MB | error | matrix work in half | seconds |\n" + "|---" * 6 + "|")
    passed = True
    for name, make in CASES.items():
        if word.lower() not in name.lower():
            continue
        case, start = make(), time.perf_counter()
        result = hw.convert(case.model, case.seen, progress=False)
        seconds = time.perf_counter() - start
        size, error, fault = score(case, result.model)
        is_met = not fault and error <= case.most_error and size <= case.most_bytes
        is_met &= (result.half_share or 0) >= case.least_share and seconds <= MOST_SECONDS
        passed &= is_met
        print(
            f"| {name}, {result.size_before / 1e6:.1f} MB | halfwise | {size / 1e6:.1f} "
            f"| {fault or f'{error:.1e}'} | {result.half_share:.0%} "
            f"| {seconds:.0f}{'' if is_met else ' MISSED'} |"
        )
        for peer, convert in peers(case.model):
            size, error, fault = score(case, convert())
            print(f"| | {peer} | {size / 1e6:.1f} | {fault or f'{error:.1e}'} | | |", flush=True)
    return passed


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(not main(*sys.argv[1:]))
