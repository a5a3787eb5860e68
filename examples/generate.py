"""Generate greedily from the files that examples/decoder.py saves. This needs no halfwise.

    python examples/generate.py build/decoder "The old lighthouse keeper"
    python examples/generate.py build/whisper speech.wav

It prints a line of JSON for each prompt or recording, with the new tokens and their text.
"""

import argparse
import json
import wave
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers.modeling_outputs  # The programs return these classes.
from transformers import AutoFeatureExtractor, AutoTokenizer

WHISPER_START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def greedy(first, step, count: int, end: int | None = None) -> list[int]:
    """`first` is the model's result for the prompt, and `step` gives that for one more token."""
    result, tokens = first, []
    while True:
        token = result.logits[:, -1:].argmax(-1)
        tokens.append(token.item())
        if len(tokens) == count or tokens[-1] == end:
            return tokens
        result = step(token, result.cache)


def continued(model, tokens: torch.Tensor, empty_cache, count: int) -> list[int]:
    def step(tokens, cache):
        return model(input_ids=tokens, cache=cache)

    return greedy(step(tokens, empty_cache), step, count)


def transcribed(start, later, features: torch.Tensor, tokenizer, count: int) -> list[int]:
    prompt = torch.tensor([tokenizer.convert_tokens_to_ids(WHISPER_START)])
    first = start(input_features=features, decoder_input_ids=prompt)
    encoded = (first.encoder_last_hidden_state,)

    def step(token, cache):
        return later(decoder_input_ids=token, encoder_outputs=encoded, cache=cache)

    return greedy(first, step, count, tokenizer.eos_token_id)


def features_of(path: str | Path, extractor) -> torch.Tensor:
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path} is not 16-bit audio.")
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        sound = torch.from_numpy(samples.reshape(-1, file.getnchannels()).mean(1) / 32768)
        rate, factor = extractor.sampling_rate, extractor.sampling_rate / file.getframerate()
    sound = F.interpolate(sound[None, None], scale_factor=factor, mode="linear")[0, 0]
    return extractor(sound.numpy(), sampling_rate=rate, return_tensors="pt").input_features


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("inputs", nargs="+", help="prompts, or WAV files for Whisper")
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be 1 or more")
    if not (args.folder / "step.pt2").exists():
        parser.error(f"{args.folder} has no step.pt2: run examples/decoder.py first")
    transformers.logging.set_verbosity_error()

    tokenizer = AutoTokenizer.from_pretrained(args.folder)
    program = torch.export.load(args.folder / "step.pt2")
    step, start = program.module(), None
    if (args.folder / "preprocessor_config.json").exists():
        start = torch.export.load(args.folder / "start.pt2").module()
        extractor = AutoFeatureExtractor.from_pretrained(args.folder)
    for given in args.inputs:
        if start:
            new = transcribed(start, step, features_of(given, extractor), tokenizer, args.tokens)
        else:
            # The saved sample shows the cache's layers, shapes and type.
            sample = program.example_inputs[1]["cache"]
            empty = [(keys[:1, :, :0], values[:1, :, :0]) for keys, values in sample]
            new = continued(
                step, tokenizer(given, return_tensors="pt").input_ids, empty, args.tokens
            )
        print(json.dumps({"tokens": new, "text": tokenizer.decode(new, skip_special_tokens=True)}))


if __name__ == "__main__":
    main()
