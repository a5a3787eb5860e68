"""Convert a decoder with its cache to float16, and check what the saved file generates.

    python examples/decoder.py
    python examples/decoder.py --model distilbert/distilgpt2
    python examples/decoder.py --model openai/whisper-tiny --out build/whisper

examples/generate.py then runs the file in another process, on ten inputs that conversion never saw.
Its greedy tokens must be float32's on at least nine. Whisper hears sentences spoken by espeak-ng
(Debian: apt install espeak-ng).
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from generate import WHISPER_START, continued, features_of, transcribed
from transformers import AutoTokenizer, DynamicCache

import halfwise as hw

SEEN = [
    "The committee will publish its findings on Tuesday, after a review of all the evidence.",
    "Why is the sky blue?",
]
UNSEEN = [
    "The old lighthouse keeper climbed the stairs and",
    "In 1969, the first people to walk on the Moon",
    "To make a good loaf of bread, you need",
    "The central bank said on Friday that",
    "My favourite thing about living near the sea is",
    "Scientists have found a new species of",
    "A function that sorts a list should",
    "The match ended in a draw after",
    "Once upon a time, in a village by a river,",
    "The best way to learn a language is",
]
TOKENS = 32


def convert(model, examples, path: Path) -> None:
    # Rounding the logits is half of the error that can change a greedy choice, so leave them wide.
    head = next(n for n, part in model.named_modules() if part is model.get_output_embeddings())
    result = hw.convert(model, examples, policy=hw.Policy("float16", modules={head: "wide"}))
    print(f"{path}\n{result.report(most_names=2)}\n", flush=True)
    result.save(path)


def language_model(name: str, tokenizer, folder: Path) -> tuple[list[str], list[list[int]]]:
    """Save the converted model. Return the unseen inputs, and float32's tokens for each."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def ids(text: str) -> torch.Tensor:
        return tokenizer(text, return_tensors="pt").input_ids

    examples = [{"input_ids": ids(text), "cache": DynamicCache()} for text in SEEN]
    convert(model, examples, folder / "step.pt2")
    return UNSEEN, [continued(model, ids(text), DynamicCache(), TOKENS) for text in UNSEEN]


def whisper(name: str, tokenizer, folder: Path) -> tuple[list[str], list[list[int]]]:
    """The same. The first step runs the encoder, and the later ones only read its keys."""
    if not shutil.which("espeak-ng"):
        raise SystemExit("Install espeak-ng to speak the sentences.")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    extractor.save_pretrained(folder)
    seen, *unseen = paths = [str(folder / f"{number}.wav") for number in range(1 + len(UNSEEN))]
    for path, text in zip(paths, [SEEN[0], *UNSEEN], strict=True):
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, text], check=True)

    tokens = torch.tensor([tokenizer.convert_tokens_to_ids(WHISPER_START)])
    start = {"input_features": features_of(seen, extractor), "decoder_input_ids": tokens}
    convert(model, [start], folder / "start.pt2")
    first = model(**start)
    step = {
        "decoder_input_ids": first.logits[:, -1:].argmax(-1),
        "encoder_outputs": (first.encoder_last_hidden_state,),
        "cache": first.cache,
    }
    convert(model, [step], folder / "step.pt2")
    heard = (features_of(path, extractor) for path in unseen)
    return unseen, [transcribed(model, model, sound, tokenizer, TOKENS) for sound in heard]


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    """Return how many of the unseen inputs give float32's tokens."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("build/decoder"), help="a folder")
    args = parser.parse_args(argv)
    is_whisper = transformers.AutoConfig.from_pretrained(args.model).model_type == "whisper"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.save_pretrained(args.out)
    inputs, wanted = (whisper if is_whisper else language_model)(args.model, tokenizer, args.out)

    command = [sys.executable, Path(__file__).with_name("generate.py"), args.out, *inputs]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    results = [*map(json.loads, lines.splitlines())]
    matches = [result["tokens"] == tokens for result, tokens in zip(results, wanted, strict=True)]
    for given, result, is_same in zip(inputs, results, matches, strict=True):
        print(f"{'same   ' if is_same else 'DIFFERS'} {given} {result['text']!r}")
    print(f"The tokens are float32's on {sum(matches)} of {len(matches)} inputs.")
    return sum(matches)


if __name__ == "__main__":
    sys.exit(main() < 9)
