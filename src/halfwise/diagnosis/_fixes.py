"""The code that puts a fix into effect, in the words of the framework that the run used."""

import glob
import os
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch

from halfwise.policy import Policy

PLAIN, AMP, ACCELERATE, LIGHTNING, TRAINER = "plain", "amp", "accelerate", "lightning", "trainer"
# A file that each framework's loop runs in. The first match wins: a `Trainer` uses Accelerate.
_FILES = {
    TRAINER: r"transformers/trainer\w*\.py",
    LIGHTNING: r"lightning/pytorch/trainer/trainer\.py",
    ACCELERATE: r"accelerate/(accelerator|optimizer|utils/operations)\.py",
}
# What to turn off, and the line that takes its place.
_LINES = {
    TRAINER: ("fp16= and bf16=", "hw.integrations.prepare_trainer(trainer, {})  # before train()"),
    LIGHTNING: (
        "precision=",
        "trainer = lightning.Trainer(plugins=hw.integrations.LightningPrecision({}))",
    ),
    ACCELERATE: (
        "mixed_precision=",
        "hw.integrations.prepare_accelerator(accelerator, {})  # before accelerator.prepare",
    ),
}
_UNSCALE_FIRST = {
    TRAINER: "trainer.args.max_grad_norm = max_norm  # in place of your own clipping",
    LIGHTNING: (
        "# Clip here, where gradients are unscaled, or give the Trainer gradient_clip_val=.\n"
        "def on_before_optimizer_step(self, optimizer):\n"
        "    torch.nn.utils.clip_grad_norm_(self.parameters(), max_norm)"
    ),
    ACCELERATE: (
        "if accelerator.sync_gradients:  # This unscales first, and PyTorch's own does not.\n"
        "    accelerator.clip_grad_norm_(model.parameters(), max_norm)"
    ),
}
# The ops that a policy knows, for the kernels that they run.
_CALLERS = {
    "mm": ("matmul", "mm", "linear"),
    "addmm": ("addmm", "linear"),
    "bmm": ("matmul", "bmm", "einsum"),
    "convolution": ("conv*",),
    "to": ("matmul", "mm", "bmm", "linear", "conv*"),
}
_WIDTH = 88
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")
_MANY_LAYERS = 3


class Setup(NamedTuple):
    """What a run was written with."""

    framework: str = PLAIN
    has_policy: bool = False  # It uses halfwise already.

    @classmethod
    def of(cls, files: Iterable[str], has_policy: bool, has_amp: bool) -> "Setup":
        """Tell from the files that were on the stack as ops ran."""
        text = "\n".join(files).replace(os.sep, "/")
        found = (name for name, file in _FILES.items() if re.search(f"/{file}$", text, re.M))
        return cls(next(found, AMP if has_amp and not has_policy else PLAIN), has_policy)

    def training(self, policy: Policy, loss_scale: float | None = None) -> str:
        """Return code that trains under a policy."""
        return self._code(
            policy,
            "policy=policy" + (f", loss_scale={loss_scale:.0f}" if loss_scale else ""),
            "model, optimizer = hw.prepare(model, optimizer, {})\n"
            "optimizer.backward(loss)  # in place of loss.backward()",
            "torch.autocast and any GradScaler",
        )

    def forward(self, policy: Policy, in_model: bool, outside_model: bool) -> str:
        """Return code that runs a model under a policy, or the code around it, or both."""
        lines = ["model = hw.prepare(model, policy=policy)"] * in_model
        lines += ["with hw.autocast(policy):\n    ..."] * outside_model
        code = self._code(policy, "policy=policy", "\n".join(lines), "torch.autocast")
        if self.framework == ACCELERATE and outside_model:
            code += "\nwith accelerator.autocast():  # around the loss too\n    ..."
        if self.framework == TRAINER and outside_model:
            code += "\nwith hw.autocast(policy):  # inside your own compute_loss\n    ..."
        return code

    def unscaling(self) -> str:
        """Return code that unscales gradients before they are clipped."""
        return _UNSCALE_FIRST.get(self.framework, "scaler.unscale_(optimizer)  # and then clip")

    def _code(self, policy: Policy, arguments: str, by_hand: str, amp: str) -> str:
        own, line = _LINES.get(self.framework, (amp, by_hand))
        is_new = self.framework != PLAIN and not self.has_policy
        note = [f"# This takes the place of {own}."] * is_new
        return "\n".join([*note, _pasted(policy), line.format(arguments)])


def merged(dtype: torch.dtype, policies: Iterable[Policy | None]) -> Policy:
    """Return one policy with the rules of all. It is not strict, since fixes mix types."""
    result, is_float32 = Policy(dtype), dtype == torch.float32
    for policy in filter(None, policies):
        is_kept = policy.weights == "float32" or (policy.weights, dtype) == (
            "stochastic",
            torch.float16,
        )
        result = result.replace(
            ops={**result.ops, **policy.ops},
            modules={**result.modules, **policy.modules},
            weights=result.weights if is_kept else policy.weights,
            outputs=result.outputs if policy.outputs == "auto" else policy.outputs,
            products=result.products
            if policy.products == "half" or is_float32
            else policy.products,
            accumulate="float64" if policy.accumulate == "float64" else result.accumulate,
        )
    return result


def float32_at(dtype: torch.dtype, places: Collection[tuple[str, str]], repeats: bool) -> Policy:
    """Return rules for these modules, or outside any for these ops. A `ValueError` if none fits.

    If the fault `repeats` in many layers, one pattern covers that part of every layer.
    """
    paths = [glob.escape(path) for path in dict.fromkeys(path for path, _ in places) if path]
    patterns = [_INDEX.sub("*", path) for path in paths]
    modules = [
        pattern if repeats and patterns.count(pattern) >= _MANY_LAYERS else path
        for path, pattern in zip(paths, patterns, strict=True)
    ]
    ops = [name for path, op in places if not path for name in _CALLERS.get(op, (op,))]
    return Policy(
        dtype, modules=dict.fromkeys(modules, "float32"), ops=dict.fromkeys(ops, "float32")
    )


def _pasted(policy: Policy) -> str:
    """Return code that makes the policy, with a line for each module if it is long."""
    code = f"policy = hw.{policy!r}"
    if len(code) > _WIDTH and policy.modules:
        rules = "".join(f"    {path!r}: {rule!r},\n" for path, rule in policy.modules.items())
        code = f"policy = hw.{repr(policy.replace(modules={}))[:-1]}, modules={{\n{rules}}})"
    return code
