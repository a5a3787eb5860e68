"""The precision policy: the value, the table of default rules, and the file format."""

from halfwise.policy._arguments import (
    Args as Args,
    Kwargs as Kwargs,
    argument as argument,
    with_torch_names as with_torch_names,
)
from halfwise.policy._choices import (
    EIGHT_BITS as EIGHT_BITS,
    RULES as RULES,
    choose as choose,
    choose_dtype as choose_dtype,
)
from halfwise.policy._conditions import When, holds as holds
from halfwise.policy._file import refuse_newer as refuse_newer
from halfwise.policy._module_patterns import (
    ModulePatterns as ModulePatterns,
    unmatched_modules as unmatched_modules,
)
from halfwise.policy._names import (
    canonical as canonical,
    catalogue as catalogue,
    is_in_place as is_in_place,
    kernel_name as kernel_name,
    op_set as op_set,
)
from halfwise.policy._onnx_names import PREFIX as PREFIX, torch_names as torch_names
from halfwise.policy._policy import (
    Policy,
    PolicyLike as PolicyLike,
    accumulator as accumulator,
    as_policy as as_policy,
)
from halfwise.policy._rules import (
    OpRule as OpRule,
    enclosing as enclosing,
    op_patterns as op_patterns,
    op_rules as op_rules,
)
from halfwise.policy._table import Kind as Kind, Trait as Trait, default_entry as default_entry

__all__ = ["Policy", "When"]
