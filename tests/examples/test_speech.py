"""The speech example learns and resumes, on a language of three tones."""

import random
import runpy
import sys
import wave
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import LOOPBACK, Pool

SCRIPT = str(Path(__file__).parents[2] / "examples" / "speech.py")
PITCHES = {"a": 300, "b": 900, "c": 2500}


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("tones"), random.Random(0)
    for number in range(40):
        text = "".join(rng.sample("abc", rng.randint(2, 3)))
        sound = np.concatenate([np.sin(np.arange(640) * PITCHES[c] * np.pi / 4000) for c in text])
        with wave.open(str(folder / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes((sound * 9000).astype("<i2").tobytes())
        (folder / f"{number}.txt").write_text(text)
    return folder


def learns_and_resumes(tones, folder):
    example, cpu = runpy.run_path(SCRIPT), torch.device("cpu")
    options = f"--weights master --reducer-dtype float16 --epochs 10 --batch 8 --data {tones}"

    def run(name):
        args = example["parse"]([*options.split(), "--checkpoint", str(folder / name)])
        return example["train"](args, cpu)

    assert run("whole.pt") < 10
    ctc_loss, calls = torch.nn.functional.ctc_loss, iter(range(14))

    def fails_midway(*args):
        next(calls)
        return ctc_loss(*args)

    with mock.patch("torch.nn.functional.ctc_loss", fails_midway), pytest.raises(StopIteration):
        run("cut.pt")
    assert torch.load(folder / "cut.pt")[0] == 3
    run("cut.pt")
    whole, cut = (torch.load(folder / name)[1][0] for name in ("whole.pt", "cut.pt"))
    assert all(torch.equal(whole[key], cut[key]) for key in whole)


def test_two_ranks_learn_in_float16_and_resume_exactly(tones, tmp_path):
    pool = Pool(2, tmp_path)
    try:
        pool.run(learns_and_resumes, tones, tmp_path)
    finally:
        pool.close()


def test_the_command_line_alone_and_then_for_longer(tones, tmp_path, monkeypatch, capsys):
    options = ["--dtype", "bfloat16", "--weights", "stochastic", "--data", str(tones)]
    options += ["--checkpoint", str(tmp_path / "new" / "run.pt")]
    for epochs, expected in ("1", "on 1 rank"), ("3", "Resuming after epoch 1\nEpoch 2"):
        monkeypatch.setattr(sys, "argv", [SCRIPT, *options, "--epochs", epochs])
        try:
            with mock.patch.dict("os.environ", LOOPBACK):
                runpy.run_path(SCRIPT, run_name="__main__")
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
        assert expected in capsys.readouterr().out
