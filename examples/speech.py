"""Train a wav2letter-style acoustic model with CTC, on one rank or several.

    python examples/speech.py --dtype float16
    torchrun --standalone --nproc-per-node 2 examples/speech.py --reducer-dtype float16
    mpirun -n 8 python examples/speech.py --weights master --checkpoint run.pt

The data is a folder of 16-bit WAV files, each with its transcript in a .txt file of the same name.
By default it is strings of digits, spoken by espeak-ng (Debian: apt install espeak-ng).
"""

import argparse
import math
import random
import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pad_sequence

import halfwise as hw

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
VOICES = [f"{a}+{v}" for a in ("en-us", "en-gb") for v in ("m1", "m2", "m3", "f1", "f2", "f3")]
BANDS, STRIDE = 40, 2


def speak_digits(folder: Path, count: int = 1000) -> None:
    if not shutil.which("espeak-ng"):
        raise SystemExit("Install espeak-ng to make the spoken digits, or pass --data FOLDER.")
    draft = folder.with_name(f"{folder.name}.partial")
    draft.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    for number in range(count):
        text = " ".join(rng.choices(DIGITS, k=rng.randint(1, 3)))
        voice = ["-v", rng.choice(VOICES), "-s", str(rng.randint(140, 200))]
        voice += ["-p", str(rng.randint(30, 70))]
        subprocess.run(["espeak-ng", *voice, "-w", draft / f"{number:04}.wav", text], check=True)
        (draft / f"{number:04}.txt").write_text(text)
    draft.rename(folder)


def log_mel(path: Path) -> torch.Tensor:
    """Return (frames, BANDS) features: 25 ms windows, 10 ms apart, normalised per recording."""
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path} is not 16-bit audio.")
        rate, channels = file.getframerate(), file.getnchannels()
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    sound = torch.from_numpy(samples.reshape(-1, channels).mean(1) / 32768).float()
    size = rate // 40
    window = torch.hann_window(size)
    power = torch.stft(sound, size, rate // 100, window=window, return_complex=True).abs() ** 2
    mels = torch.log1p(torch.fft.rfftfreq(size, 1 / rate) / 700)
    width = math.log1p(min(rate / 2, 8000) / 700) / (BANDS + 1)
    filters = (1 - (mels / width - torch.arange(1, BANDS + 1)[:, None]).abs()).clamp(min=0)
    features = (filters @ power + 1e-4).log().T
    return (features - features.mean()) / (features.std() + 1e-5)


def read_folder(folder: Path) -> list[tuple[torch.Tensor, str]]:
    paths = sorted(folder.rglob("*.wav"))
    if len(paths) < 5:
        raise SystemExit(f"{folder} needs at least 5 WAV files, and has {len(paths)}.")
    if missing := [path for path in paths if not path.with_suffix(".txt").exists()]:
        raise SystemExit(f"{missing[0]} has no transcript in a .txt file beside it.")
    texts = [" ".join(path.with_suffix(".txt").read_text().lower().split()) for path in paths]
    return list(zip(map(log_mel, paths), texts, strict=True))


def acoustic_model(letters: int, dtype: str, width: int = 64) -> nn.Module:
    layers: list[nn.Module] = [hw.Cast(dtype)]
    for inputs, stride in (BANDS, STRIDE), (width, 1), (width, 1), (width, 1):
        conv = nn.Conv1d(inputs, 2 * width, 9, stride, padding=4)
        nn.init.normal_(conv.weight, std=math.sqrt(3 / (9 * inputs)))  # GLU halves the signal.
        layers += [weight_norm(conv), nn.GLU(dim=1), nn.Dropout(0.1)]
    return nn.Sequential(*layers, weight_norm(nn.Conv1d(width, letters, 1)))


def listen(model: nn.Module, batch, device) -> tuple[torch.Tensor, list[int]]:
    """Return log-probabilities as (frames, batch, letters), and each recording's frames."""
    features = pad_sequence([features for features, _ in batch], batch_first=True)
    scores = model(features.transpose(1, 2).to(device))
    lengths = [math.ceil(len(features) / STRIDE) for features, _ in batch]
    return scores.permute(2, 0, 1).log_softmax(-1), lengths


def edit_distance(a: str, b: str) -> int:
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]


@torch.no_grad()
def error_rate(model: nn.Module, data, alphabet: list[str], device) -> float:
    """Return the percentage of letters that greedy decoding gets wrong. The ranks share it out."""
    model.eval()
    errors = 0
    for item in data[dist.get_rank() :: dist.get_world_size()]:
        best = listen(model, [item], device)[0].argmax(-1).flatten().unique_consecutive()
        errors += edit_distance("".join(alphabet[i] for i in best.tolist()).strip(), item[1])
    total = hw.distributed.all_reduce(torch.tensor(float(errors), device=device))
    return 100 * total.item() / sum(len(text) for _, text in data)


def train(args: argparse.Namespace, device: torch.device) -> float:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    say = (lambda text: print(text, flush=True)) if rank == 0 else (lambda text: None)
    folder = args.data or Path.home() / ".cache" / "halfwise" / "spoken-digits"
    if rank == 0 and args.data is None and not folder.exists():
        say(f"Speaking digits into {folder}")
        speak_digits(folder)
    dist.barrier()
    data = read_folder(folder)
    held_out, training = data[::5], [item for i, item in enumerate(data) if i % 5]
    alphabet = ["", *sorted({letter for _, text in data for letter in text})]  # CTC's blank is 0.
    size = max(min(args.batch, len(training)) // ranks, 1) * ranks
    if not (steps := len(training) // size):
        raise SystemExit(f"{ranks} ranks need at least as many recordings to train on.")

    torch.manual_seed(args.seed)
    model = acoustic_model(len(alphabet), args.dtype).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, args.epochs * steps + 1)
    policy = hw.Policy(args.dtype, weights=args.weights)
    parts = hw.prepare(model, optimizer, scheduler, policy=policy, max_grad_norm=1.0)
    model, optimizer, scheduler = parts
    ddp = DistributedDataParallel(model)
    ddp.register_comm_hook(hw.distributed.Reducer(args.reducer_dtype), hw.distributed.reduce_hook)

    done = 0
    if args.checkpoint and args.checkpoint.exists():
        done, states = torch.load(args.checkpoint, map_location="cpu", weights_only=True)
        # The schedule keeps only its place, so that --epochs and --batch may differ this time.
        place = min(states[2]["last_epoch"], done * steps)
        states[2] = {**scheduler.state_dict(), "last_epoch": place}
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
        say(f"Resuming after epoch {done}")

    for epoch in range(done + 1, args.epochs + 1):
        # Seeded by the epoch, so that a resumed run has the same batches and dropout.
        order = random.Random(f"{args.seed} {epoch}").sample(training, len(training))
        torch.manual_seed((args.seed * 10_000 + epoch) * ranks + rank)
        model.train()
        total = torch.zeros((), device=device)
        for step in range(steps):
            batch = order[step * size : (step + 1) * size][rank::ranks]
            letters = [alphabet.index(letter) for _, text in batch for letter in text]
            targets = torch.tensor(letters, dtype=torch.long, device=device)
            optimizer.zero_grad()
            scores, lengths = listen(ddp, batch, device)
            loss = F.ctc_loss(scores, targets, lengths, [len(text) for _, text in batch])
            optimizer.backward(loss)
            optimizer.step()
            scheduler.step()
            total += loss.detach()
        if args.checkpoint and rank == 0:
            draft = args.checkpoint.with_name(f"{args.checkpoint.name}.partial")
            draft.parent.mkdir(parents=True, exist_ok=True)
            torch.save((epoch, [part.state_dict() for part in parts]), draft)
            draft.replace(args.checkpoint)  # A kill while saving leaves the last one whole.
        hw.distributed.all_reduce(total, op="mean")
        say(f"Epoch {epoch}: loss {total / steps:.4f}, loss scale {optimizer.last_step.scale:g}")

    rate = error_rate(model, held_out, alphabet, device)
    say(f"Held-out letter error rate: {rate:.2f}% on {ranks} rank{'s' * (ranks > 1)}")
    return rate


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    types = ["float16", "bfloat16", "float32"]
    parser.add_argument("--data", type=Path, help="a folder of WAV files and transcripts")
    parser.add_argument("--dtype", choices=types, default="float16")
    parser.add_argument("--weights", choices=["float32", "master", "stochastic"], default="float32")
    parser.add_argument("--reducer-dtype", choices=types, default="float32")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch", type=int, default=16, help="recordings a step, over all ranks")
    parser.add_argument("--checkpoint", type=Path, help="saved each epoch, and resumed from")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.weights == "stochastic" and args.dtype != "bfloat16":
        parser.error("--weights stochastic needs --dtype bfloat16")
    return args


if __name__ == "__main__":
    arguments = parse()
    train(arguments, hw.distributed.init())
    dist.destroy_process_group()
