"""Where an op is: its phase, its module and its line. In backward, those of its forward op."""

import linecache
import os
import re
import sys
import threading
import weakref
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from halfwise._compat import torch_autograd, torch_modules
from halfwise._core import LIBRARIES, user_line
from halfwise.diagnosis import _autocast
from halfwise.diagnosis._findings import BACKWARD, DOUBLE_BACKWARD, FORWARD, STEP
from halfwise.diagnosis._fixes import Setup
from halfwise.diagnosis._ops import Op
from halfwise.policy import Policy, canonical
from halfwise.runtime import running_op
from halfwise.training import PreparedBackward, Scaler, Stepper, Update, true_gradients

_HALFWISE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OUR_TRAINING = os.path.join(_HALFWISE, "training", "")
_MODULE = nn.modules.module.__file__
_FUNCTIONAL = (nn.functional.__file__, os.path.join(_HALFWISE, "functional.py"))
_LIBRARIES = (*LIBRARIES, os.path.join(os.path.dirname(os.__file__), "contextlib.py"))
_WRITTEN_CAST = re.compile(r"\.(half|bfloat16|type_as|type|to|copy_)\(|dtype ?=")
_WRITTEN_IN_PLACE = re.compile(r"[-+*/]=|[a-z]_\(|\bout=")
# These come to the dispatcher as `mm`, `bmm` or `addmm`.
_WRITTEN_PRODUCT = re.compile(r"linear(?=\()|einsum|matmul|@")
_SCALED = (PreparedBackward.run.__code__, true_gradients.__code__)
# What casts a model's weights and buffers, by the name of the method that visits each module.
_LOADERS = {"_apply": "Module.to", "load": "load_state_dict", "load_state_dict": "load_state_dict"}
# A backward pass is traced to its forward ops if it starts within this many of them.
_REMEMBERED = 1 << 18

GRAD_SCALER, OUR_SCALER = "GradScaler", "halfwise"


class Site(NamedTuple):
    phase: str
    module: str
    source: str
    op: str  # as the user called it, where that can be told
    kernel: str
    in_module: bool = False
    is_ours: bool = False  # halfwise's own bookkeeping of a step
    scaler: str = ""  # what is multiplying a loss by its scale here, if anything

    @property
    def label(self) -> str:
        kernel = "to_copy" if self.kernel == "to" else self.kernel
        return self.op if kernel == self.op else f"{self.op} ({kernel})"

    @property
    def line(self) -> str:
        path, _, number = self.source.rpartition(":")
        return linecache.getline(path, int(number)) if number.isdigit() else ""

    @property
    def is_written_cast(self) -> bool:
        """Tell whether the user's own line asks for a type, which no policy overrides."""
        is_cast = self.op in ("to", "copy", "arange", "linspace") and not self.is_backward
        return is_cast and bool(_WRITTEN_CAST.search(self.line))

    @property
    def is_written_in_place(self) -> bool:
        """Given an op that changes a tensor, tell whether the user asked for that."""
        return self.op == self.kernel or bool(_WRITTEN_IN_PLACE.search(self.line))

    @property
    def is_loading(self) -> bool:
        return self.op in _LOADERS.values()

    @property
    def is_backward(self) -> bool:
        return self.phase in (BACKWARD, DOUBLE_BACKWARD)


class Sites:
    def __init__(self, model: nn.Module | None) -> None:
        self.model = model
        self.stepping = 0  # how many optimizers are inside `step`
        self.is_ending_step = False  # a prepared optimizer's, which runs no hooks if it skips
        self.policy: Policy | None = None  # the last that an op ran under
        self.scaler: Scaler | None = None  # of a prepared optimizer that is starting backward
        self.line_in_backward = ""  # the user's hook or backward that is running an op, if any
        self._files: set[str] = set()
        self._has_amp = False
        self._paths: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._weights: dict[int, str] | None = None
        self._known: dict[Site, Site] = {}
        self._made: dict[int, list[Any]] = {}  # for each thread, the site of each autograd node
        self._counts: dict[int, int] = {}
        if model is not None:
            self._meet(model)

    @property
    def setup(self) -> Setup:
        return Setup.of(self._files, self.policy is not None, self._has_amp)

    def current(self, op: Op) -> Site:
        """Return the site of the op that is being dispatched."""
        node = torch_autograd.running_node()
        modules: list[nn.Module] = []
        source = applier = function = scaler = ""
        name, self.policy = running_op.name, running_op.policy or self.policy
        is_ours = is_recomputing = is_stepping = False
        frame: FrameType | None = sys._getframe(2)
        while frame and (node is None or frame.f_code is not torch_autograd.ENGINE_CALL):
            code = frame.f_code
            if code is torch_modules.MODULE_CALL:
                modules.append(frame.f_locals["self"])
            elif op.is_cast and code.co_name in _LOADERS and code.co_filename == _MODULE:
                names, name = frame.f_locals, _LOADERS[code.co_name]
                modules.append(names["module" if code.co_name == "load" else "self"])
            elif not code.co_filename.startswith(_LIBRARIES):
                self._files.add(code.co_filename)
                source = source or f"{code.co_filename}:{frame.f_lineno}"
                if function and not applier:
                    applier = f"{code.co_filename}:{frame.f_lineno}"
                function = function or _function_of(code)
            elif code.co_name == "recompute_fn":
                is_recomputing = True
            elif not source and not modules:
                is_ours = is_ours or code.co_filename.startswith(_OUR_TRAINING)
                if code in _SCALED:
                    self.scaler = frame.f_locals.get("scaler")
                    scaler = OUR_SCALER
                elif code.co_name == "scale" and code.co_filename.endswith("grad_scaler.py"):
                    scaler = GRAD_SCALER
                elif code is Update.run.__code__:
                    is_stepping = True
                elif code is Stepper.finish.__code__:
                    self.is_ending_step = True
                elif code.co_filename in _FUNCTIONAL and code.co_name[0] != "_":
                    name = canonical(code.co_name)
            frame = frame.f_back
        if node is not None and not modules and not is_recomputing:
            site, self.line_in_backward = self.of_node(node, op.name, source), source
        else:
            phase = STEP if (self.stepping or is_stepping) and not modules else FORWARD
            if not name and modules and isinstance(modules[0], nn.Linear) and op.is_product:
                name = "linear"
            path, is_ours = self._path(modules), is_ours and phase == STEP
            name, scaler = name or op.name, scaler if op.name == "mul" else ""
            site = Site(phase, path, source, name, op.name, bool(modules), is_ours, scaler)
            self._has_amp = self._has_amp or _autocast.is_on()
        site = self._known.get(site) or self._known.setdefault(site, _as_written(site))
        self._remember(site._replace(source=applier, op=function) if applier else site)
        return site

    def weight_name(self, tensor: Tensor) -> str | None:
        """Return the name of the parameter that holds these values, if one does."""
        if self._weights is None:
            roots = sorted(self._roots, key=lambda root: root is self.model)
            named = (item for root in roots for item in root.named_parameters())
            self._weights = {_address(weight): name for name, weight in named}
        name = self._weights.get(_address(tensor))
        return "" if name is None and isinstance(tensor, nn.Parameter) else name

    def forget_weights(self) -> None:
        self._weights = None

    def of_node(self, node: Any, kernel: str, source: str = "") -> Site:
        """Return the site of a kernel that an autograd node runs."""
        if (leaf := torch_autograd.leaf_of(node)) is not None:
            path = (self.weight_name(leaf) or "").rpartition(".")[0]
            return Site(BACKWARD, path, source or user_line(), "accumulate_grad", kernel)
        number = torch_autograd.node_number(node)
        # Each thread numbers its own nodes. The maker is the one whose count is just past this.
        threads = [t for t, count in self._counts.items() if 0 < count - number <= _REMEMBERED]
        thread = min(threads, key=self._counts.__getitem__, default=None)
        made: Site | None = None if thread is None else self._made[thread][number % _REMEMBERED]
        if made is None:  # Forward ran before the audit began.
            return Site(BACKWARD, "", source or user_line(), node.name(), kernel)
        phase = DOUBLE_BACKWARD if made.is_backward else BACKWARD
        return made._replace(phase=phase, kernel=kernel)

    def _remember(self, site: Site) -> None:
        """Give the site to every node made since the last op, which includes this op's."""
        thread, count = threading.get_ident(), torch_autograd.next_node_number()
        if thread not in self._made:
            self._made[thread], self._counts[thread] = [None] * _REMEMBERED, max(count - 1, 0)
        for number in range(max(self._counts[thread], count - _REMEMBERED), count):
            self._made[thread][number % _REMEMBERED] = site
        self._counts[thread] = count

    def _path(self, modules: list[nn.Module]) -> str:
        if not modules:
            return ""
        if modules[-1] not in self._paths:
            self._meet(_owner(modules[-1]))
        return next(self._paths[module] for module in modules if module in self._paths)

    def _meet(self, root: nn.Module) -> None:
        self._roots.add(root)
        self._weights = None
        for path, module in root.named_modules():
            if self.model is None or root is self.model or module not in self._paths:
                self._paths[module] = path


def module_arguments() -> list[Any]:
    """Return the innermost running module's arguments. A global hook sees none passed by name."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not torch_modules.MODULE_CALL:
        frame = frame.f_back
    return [frame.f_locals["args"], frame.f_locals["kwargs"]] if frame else []


def _owner(module: nn.Module) -> nn.Module:
    """Return the model whose `training_step` or the like is running this part of it, or else it."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name.endswith(("_step", "generate")):
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module) and module in owner.modules():
                module = owner
        frame = frame.f_back
    return module


def _function_of(code: CodeType) -> str:
    """Return the name of the `autograd.Function` whose static `forward` this is, if it is one."""
    if code.co_name != "forward" or code.co_varnames[:1] == ("self",):
        return ""
    owner = code.co_qualname.split(".")[-2:-1]
    return owner[0] if owner and owner != ["<locals>"] else ""


def _as_written(site: Site) -> Site:
    is_product = site.op in ("mm", "bmm", "addmm", "mv") and not site.is_backward
    match = _WRITTEN_PRODUCT.search(site.line) if is_product else None
    return site._replace(op=match[0].replace("@", "matmul")) if match else site


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, ValueError):  # It is lazy, sparse or a wrapper.
        return 0
