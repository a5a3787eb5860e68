"""The way from uncompiled code into `_compile`, which is imported when it is first needed."""

from typing import Any

from halfwise._compat import torch_compile
from halfwise._core import warn


def compiler() -> Any:
    """Return the package. Dynamo runs an import as it traces it."""
    from halfwise.runtime import _compile

    return _compile


def expect_compilation(is_in_scope: bool) -> None:
    """Have frames keep the policy from their first op. Call this as a scope begins and ends."""
    is_new = torch_compile.at_each_compilation(_on_compilation)
    if is_new and is_in_scope and torch_compile.has_compiled():
        warn(
            "torch.compile was first used, or was reset, under a halfwise policy, and compiled "
            "code that has only ops such as F.pad. That code follows torch's autocast, and not the "
            "policy. Call torch.compile and torch.compiler.reset before entering the policy."
        )


def expect_half_weights() -> None:
    """Have later compilations take half weights whose gradients are float32."""
    torch_compile.at_each_compilation(_with_half_weights)


def _on_compilation(_: Any) -> None:
    compiler().on_compilation()


def _with_half_weights(_: Any) -> None:
    compiler().hide_wide_gradients()
