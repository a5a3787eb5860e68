"""PyTorch's private names: those that we match as strings still exist, and any may go missing."""

import ast
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

import halfwise as hw
from halfwise._compat import MISSING, torch_autograd, torch_optim

SOURCE = Path(hw.__file__).parent
FSDP = "torch.distributed.fsdp._fully_shard"
# A string that stops matching raises nothing, so each is looked for where PyTorch defines it.
HOMES = {
    "torch._dynamo.eval_frame": "_orig_mod compile_wrapper",
    "torch._dynamo.variables.builder": "safe_grad",
    "torch._dynamo.variables.tensor": "as_tensor",
    "torch._dynamo.symbolic_convert": "symbolic_torch_function_state",
    "torch._dynamo.convert_frame": "output_codes",
    "torch._higher_order_ops.wrap": "tag_activation_checkpoint wrap_activation_checkpoint",
    "torch.amp.grad_scaler": "_step_supports_amp_scaling",
    "torch._dynamo.decorators": "_dynamo_marked_constant",
    "torch.distributed._composable.replicate": "_ddp DDP",
    "torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook": "PowerSGDState",
    f"{FSDP}._fsdp_param": "_unsharded_param orig_dtype unsharded_accumulated_grad",
    f"{FSDP}._fsdp_param_group": "_partial_reduce_output",
    "torch.export._unlift": "_guards_fn",
    "torch.nn.functional": "has_torch_function_unary has_torch_function_variadic",
    "torch.nn.modules.module": """
        _apply _call_impl _forward_pre_hooks _load_state_dict_post_hooks _load_state_dict_pre_hooks
    """,
    "torch.optim.lr_scheduler": "_opt_called _wrapped_by_lr_sched",
    "torch.optim.optimizer": "hooked "
    + " ".join((*torch_optim._STEP_HOOKS, *torch_optim._STATE_HOOKS)),
    "torch.utils.checkpoint": "frame recompute_fn run_function",
}
# Each is tried beside another way, for the versions or builds that lack it.
OPTIONAL = """
    _build_parameters_for_reducer _fsdp_param_groups _linear_pointwise _is_amx_fp16_supported
    _is_amx_tile_supported _is_avx512_bf16_supported
"""


def strings(folder):
    """Return the plain string literals in a folder's code."""
    found = set()
    for path in folder.rglob("*.py"):
        nodes = [*ast.walk(ast.parse(path.read_text()))]
        parts = {id(part) for n in nodes if isinstance(n, ast.JoinedStr) for part in n.values}
        constants = (n.value for n in nodes if isinstance(n, ast.Constant) and id(n) not in parts)
        found |= {value for value in constants if isinstance(value, str)}
    return found


@pytest.mark.parametrize("home", HOMES)
def test_a_name_that_is_matched_as_a_string_is_still_in_pytorch(home):
    words = set(re.findall(r"\w+", inspect.getsource(importlib.import_module(home))))
    assert not set(HOMES[home].split()) - words


def test_every_private_string_is_checked():
    private = {s for s in strings(SOURCE / "_compat") if re.fullmatch(r"_[a-z]\w+", s)}
    known = " ".join((*HOMES.values(), OPTIONAL)).split()
    assert {s for s in private if not s.startswith("_halfwise")} <= {*known}


def test_every_dotted_name_exists():
    paths = {s for s in strings(SOURCE) if re.fullmatch(r"torch(\.\w+)+", s)}
    assert {"torch._lowrank", "torch.nn.utils.weight_norm", "torch._C._is_cow_tensor"} <= paths
    assert set(MISSING) <= {"torch._C._remove_obj_from_tls"}  # PyTorch 2.11 lacks it.
    for path in paths - set(MISSING):
        pkgutil.resolve_name(path)


def without(paths, program):
    """Run a program on a PyTorch that lacks these names while halfwise is imported."""
    setup = f"""
import pkgutil, pytest, torch
with pytest.MonkeyPatch.context() as patch:
    places = [path.rpartition(".")[::2] for path in {sorted(paths)}]
    for owner, name in [(pkgutil.resolve_name(owner), name) for owner, name in places]:
        if name in getattr(owner, "__dict__", ()) and hasattr(owner, name):
            patch.delattr(owner, name)
    import halfwise as hw
"""
    done = subprocess.run([sys.executable, "-c", setup + program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_import_needs_no_private_name():
    paths = {s for s in strings(SOURCE / "_compat") if re.fullmatch(r"torch.*\._.*\w", s)}
    paths = {p for p in paths - {*MISSING} if not inspect.ismodule(pkgutil.resolve_name(p))}
    program = """
assert len(hw._compat.MISSING) > 40
with pytest.raises(RuntimeError, match="halfwise needs torch._.*Upgrade halfwise"):
    hw.prepare(torch.nn.Linear(2, 2))
"""
    # PyTorch itself cannot look up an op, or define one, without these.
    needed = "torch._ops.", "torch._C._dispatch_has_kernel"
    without({p for p in paths if not p.startswith(needed)}, program)


def test_a_missing_name_costs_only_its_own_feature():
    paths = "_C._dynamo.eval_frame._FrameAction _C._is_cow_tensor _lazy_clone _weight_norm"
    program = """
torch.manual_seed(0)
model, x = torch.nn.Linear(64, 64), torch.randn(8, 64)
optimizer = torch.optim.SGD(model.parameters(), 0.5)
model, optimizer = hw.prepare(model, optimizer, policy=hw.Policy(weights="master"))
for _ in range(3):
    exact = x.double() @ model.weight.double().T + model.bias.double()
    output = model(x)
    assert (output - exact).norm() < 0.01 * exact.norm()
    optimizer.backward(output.square().mean())
    optimizer.step()
with pytest.raises(Exception, match="For torch.compile, halfwise needs .*_FrameAction"):
    torch.compile(lambda x: model(x), backend="eager")(x)
"""
    without([f"torch.{path}" for path in paths.split()], program)


def test_a_stashed_value_is_held_for_just_as_long_as_it_is_stashed():
    value = {0}
    reference = weakref.ref(value)
    torch_autograd.stash("halfwise_test", value)
    del value
    assert reference() is not None
    torch_autograd.stash("halfwise_test", None)
    assert reference() is None
