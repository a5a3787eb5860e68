"""A language model's step in each trainer, against that trainer's own bfloat16 mode."""

import copy
import tempfile
import time
from collections.abc import Callable

import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from timing import speed_up
from torch import Tensor, nn

import halfwise as hw

WARM_UP, TIMED = 4, 12
STEPS = WARM_UP + TIMED + 1
Train = Callable[[nn.Module, Tensor, hw.Policy | None], None]


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def with_trainer(model: nn.Module, tokens: Tensor, policy: hw.Policy | None) -> None:
    examples = [{"input_ids": row, "labels": row} for row in tokens.cpu()] * STEPS
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=len(tokens),
            max_steps=STEPS,
            optim="adamw_torch_fused",
            bf16=policy is None,
            use_cpu=tokens.is_cpu,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # With more, it would use DataParallel.
        trainer = transformers.Trainer(model, arguments, train_dataset=examples)
        trainer.remove_callback(transformers.PrinterCallback)
        if policy:
            hw.integrations.prepare_trainer(trainer, policy)
        trainer.train()


def with_accelerate(model: nn.Module, tokens: Tensor, policy: hw.Policy | None) -> None:
    accelerator = Accelerator(mixed_precision="no" if policy else "bf16", cpu=tokens.is_cpu)
    if policy:
        hw.integrations.prepare_accelerator(accelerator, policy)
    model, optimizer = accelerator.prepare(model, adamw(model))
    for _ in range(STEPS):
        accelerator.backward(model(tokens, labels=tokens).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def with_lightning(model: nn.Module, tokens: Tensor, policy: hw.Policy | None) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch: Tensor) -> Tensor:
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return adamw(self)

    module = Module()
    module.model = model
    quiet = "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
    # It does not clip, which Lightning's own precision refuses to do for a fused optimizer.
    lightning.Trainer(
        accelerator=tokens.device.type,
        devices=1,
        max_steps=STEPS,
        precision=None if policy else "bf16-mixed",
        plugins=policy and hw.integrations.LightningPrecision(policy),
        **dict.fromkeys(quiet, False),
    ).fit(module, torch.utils.data.DataLoader([tokens] * STEPS, batch_size=None))


TRAINERS: dict[str, Train] = {
    "Transformers": with_trainer,
    "Accelerate": with_accelerate,
    "Lightning": with_lightning,
}


def seconds(train: Train, model: nn.Module, tokens: Tensor, policy: hw.Policy | None) -> float:
    """Time the steps in the middle of a run. The trainer owns the loop, so a hook counts them."""
    model, times = copy.deepcopy(model), []

    def note(*_: object) -> None:
        if tokens.is_cuda and len(times) in (WARM_UP, WARM_UP + TIMED):
            torch.cuda.synchronize()
        times.append(time.perf_counter())

    model.register_forward_pre_hook(note)
    try:
        train(model, tokens, policy)
    finally:  # Accelerate keeps one precision for the whole process.
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    return times[WARM_UP + TIMED] - times[WARM_UP]


def ratio(train: Train, model: nn.Module, tokens: Tensor, rounds: int = 3) -> float:
    """Return how many times faster a step is under the default policy."""
    sides = hw.Policy("bfloat16"), None
    runs = [[seconds(train, model, tokens, policy) for policy in sides] for _ in range(rounds)]
    return speed_up(*zip(*runs, strict=True))
