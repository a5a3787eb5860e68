"""Giving each weight its type. A trained one is float32, unless it is rounded stochastically."""

import collections
import itertools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfwise._compat import torch_modules, torch_tensors
from halfwise._compat.torch_distributed import is_sharded, local
from halfwise._core import PrecisionError, type_name
from halfwise.ops import HALVES
from halfwise.policy import Policy, op_rules
from halfwise.runtime import NARROWED, adapter_weights, drop_kept_copy, too_large
from halfwise.training._agreement import least, mesh_groups
from halfwise.training._owners import amend, note_of, owners_of
from halfwise.training._shards import check_unused, half_weights, store_shards

_NORMS = (torch_modules.NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_TABLES = (nn.Embedding, nn.EmbeddingBag)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# Transformers' experts hold all their matrices in these.
_EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def store_weights(
    rules: Mapping[nn.Module, str | None], policy: Policy, has_optimizer: bool = False
) -> None:
    """Give the parameters and buffers of these modules the types that the policy asks for."""
    holders: dict[Tensor, list[tuple[nn.Module, str]]] = {}
    for module in rules:
        weight: Tensor
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            holders.setdefault(weight, []).append((module, name))
            amend(weight, module=weakref.ref(module))
            if policy.weights != "master":
                drop_kept_copy(weight)
    _store_shards(rules, holders, policy)
    plain: list[Tensor] = [weight for weight in holders if not is_sharded(weight)]
    buffers = [buffer for module in rules for buffer in module.buffers(recurse=False)]
    ties = _ties([*plain, *buffers])
    trained: list[Tensor] = [weight for weight in plain if _is_trained(weight)]
    narrow: set[Tensor] = set()
    if policy.weights == "stochastic":
        # A stock optimizer may hold those that a prepared one does not.
        owned = [weight for weight in trained if owners_of(weight) or not has_optimizer]
        narrow = {w for w in owned if _is_narrow(w, holders[w], ties.get(w, []), rules, policy)}
        narrow -= adapter_weights(rules)  # They are small, and hold all that is learned.
    for weight in trained:
        was_narrowed = any(name in getattr(m, NARROWED, ()) for m, name in holders[weight])
        if weight in narrow and weight.dtype != torch.bfloat16:
            retype([weight], torch.bfloat16)
        elif weight not in narrow and (policy.dtype in HALVES or was_narrowed):
            widen(weight, ties.get(weight))
    for module in rules:
        _note_narrowed(module, narrow)
        if policy.dtype in HALVES and not _holds_packed_weights(module):
            for buffer in module.buffers(recurse=False):
                if buffer.dtype in HALVES and buffer not in ties:
                    buffer.data = buffer.data.float()
        if narrow:
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                _leave_checkpoint(tensor, ties)
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def widen(weight: Tensor, ties: list[Tensor] | None = None) -> None:
    """Make a half weight float32, with its optimizer state and whatever shares its memory."""
    if weight.dtype not in HALVES:
        return
    if is_sharded(weight):
        # Setting `.data` would change the `DTensor`'s type, but not its contents'.
        widened = nn.Parameter(weight.detach().float(), weight.requires_grad)
        vars(widened).update(vars(weight))
        torch.utils.swap_tensors(weight, widened)
    elif weight.is_cpu and weight.is_shared() and not note_of(weight).was_retyped:
        raise PrecisionError(
            f"A {type_name(weight.dtype)} weight in shared memory would lose small updates, and a "
            "float32 one made now would not be shared. Call model.float() before share_memory()."
        )
    else:
        retype(ties or [weight], torch.float32)
    for owner in owners_of(weight):
        widen_state(owner.optimizer().state.get(weight, {}))


def widen_state(state: dict[str, Any]) -> None:
    """Make one weight's half optimizer state float32."""
    for key, value in state.items():
        if isinstance(value, Tensor) and value.dtype in HALVES:
            state[key] = value.float()


def retype(tensors: list[Tensor], dtype: torch.dtype) -> None:
    """Change the type of tensors that share one storage, in place, so that optimizers keep them."""
    values = [tensors[0].detach().to(dtype)]
    if len(tensors) > 1:
        whole = tensors[0].new_empty(0).set_(tensors[0].untyped_storage()).to(dtype)
        values = [whole.as_strided(t.shape, t.stride(), t.storage_offset()) for t in tensors]
    for tensor, value in zip(tensors, values, strict=True):
        grad, tensor.grad = tensor.grad, None
        tensor.data = value
        tensor.grad = None if grad is None else grad.to(dtype)
        amend(tensor, was_retyped=True)


def _is_trained(weight: Tensor) -> bool:
    is_plain = type(local(weight)) in (Tensor, nn.Parameter)  # Any other may be packed, or lazy.
    return is_plain and weight.requires_grad and weight.dtype in (torch.float32, *HALVES)


def _is_narrow(
    weight: Tensor,
    holders: list[tuple[nn.Module, str]],
    ties: list[Tensor],
    rules: Mapping[nn.Module, str | None],
    policy: Policy,
) -> bool:
    """Tell whether a trained weight is to be bfloat16, under `weights="stochastic"`."""
    if any(rules[module] == "float32" or isinstance(module, _NORMS) for module, _ in holders):
        return False
    if weight.dtype == torch.bfloat16:
        return True
    # cuDNN keeps a recurrent layer's weights in one block, which is no tie.
    is_tied = ties and not (weight.is_cuda and isinstance(holders[0][0], nn.RNNBase))
    if is_tied or (weight.is_cpu and weight.is_shared()):
        return False
    return all(
        rules[module] == "half"
        or _is_multiplied(module, name, policy)
        or (isinstance(module, _TABLES) and name == "weight")
        for module, name in holders
    )


def _is_multiplied(module: nn.Module, name: str, policy: Policy) -> bool:
    """Tell whether this is a matrix that a known layer reads only in a half product."""
    op = None
    if isinstance(module, nn.RNNBase) and name.startswith("weight_"):
        op = module.mode.lower()
    elif isinstance(module, nn.RNNCellBase) and name in ("weight_ih", "weight_hh"):
        op = {nn.LSTMCell: "lstm_cell", nn.GRUCell: "gru_cell"}.get(type(module), "rnn_tanh_cell")
    elif isinstance(module, nn.MultiheadAttention) and name.endswith("_proj_weight"):
        op = "linear"
    elif name in _EXPERT_WEIGHTS and {"has_gate", "is_transposed"} <= vars(module).keys():
        op = "grouped_mm"
    elif name != "weight":
        return False
    elif isinstance(module, nn.Linear | nn.Bilinear):
        op = "linear" if isinstance(module, nn.Linear) else "bilinear"
    elif isinstance(module, (*_CONVOLUTIONS, *_TRANSPOSED)):
        op = f"conv{'_transpose' * module.transposed}{len(module.kernel_size)}d"
    elif (
        f"{type(module).__module__}.{type(module).__name__}" == "transformers.pytorch_utils.Conv1D"
    ):
        op = "addmm"
    return op is not None and all(rule in ("half", "wide") for rule in op_rules(policy.ops, op)[:1])


def _store_shards(
    rules: Mapping[nn.Module, str | None],
    holders: Mapping[Tensor, list[tuple[nn.Module, str]]],
    policy: Policy,
) -> None:
    """Widen trained shards, and have FSDP gather in half those that only half products read."""
    shards = [weight for weight in holders if is_sharded(weight)]
    for shard in filter(_is_trained, shards if policy.dtype in HALVES else ()):
        if shard.dtype in HALVES:
            check_unused(rules)
            widen(shard)
    types = {}
    if (half := half_weights(policy)) is not None:
        large = _large_shards(shards) if half == torch.float16 else set()
        for shard in shards:
            is_half = shard.dtype == torch.float32 and shard not in large
            for module, name in holders[shard]:
                is_half &= rules[module] != "float32" and _is_multiplied(module, name, policy)
            types[shard] = half if is_half else shard.dtype
    store_shards(rules, types)


def _large_shards(shards: list[Tensor]) -> set[Tensor]:
    """Return the shards that float16 cannot hold on some rank."""
    parts = [local(shard) for shard in shards]
    if not parts or parts[0].is_meta:
        return set()
    large = too_large(parts)
    fit = torch.tensor([part not in large for part in parts], dtype=torch.float32, device="cpu")
    return set(itertools.compress(shards, (least(fit, mesh_groups(shards)) == 0).tolist()))


def _ties(tensors: Iterable[Tensor]) -> dict[Tensor, list[Tensor]]:
    """Return, for each tensor that shares its storage, all that do."""
    by_storage = collections.defaultdict(list)
    for tensor in dict.fromkeys(tensors):
        if torch_tensors.is_ordinary(tensor) and tensor.numel():
            by_storage[tensor.untyped_storage(), tensor.dtype].append(tensor)
    return {tensor: group for group in by_storage.values() if len(group) > 1 for tensor in group}


def _note_narrowed(module: nn.Module, narrow: set[Tensor]) -> None:
    before = vars(module).pop(NARROWED, ())
    names = tuple(
        name
        for name, weight in module.named_parameters(recurse=False)
        if weight in narrow or (name in before and weight.dtype == torch.bfloat16)
    )
    if names:
        vars(module)[NARROWED] = names


def _holds_packed_weights(module: nn.Module) -> bool:
    """A quantised layer's kernel takes its scales in the type that they have."""
    tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return any(
        not nn.parameter.is_lazy(t)
        and t.dim() > 1
        and t.dtype not in (*HALVES, torch.float32, torch.float64, torch.int64, torch.bool)
        for t in tensors
    )


def _leave_checkpoint(tensor: Tensor, ties: Mapping[Tensor, Any]) -> None:
    """Copy a tensor out of a mapped file, or it would keep all the float32 weights in memory."""
    is_alone = tensor.is_cpu and torch_tensors.is_ordinary(tensor) and tensor not in ties
    if is_alone and not (tensor.untyped_storage().resizable() or tensor.is_shared()):
        tensor.data = tensor.data.clone()
