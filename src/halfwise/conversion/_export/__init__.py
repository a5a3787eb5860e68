"""The `torch.export` front end."""

import contextlib
import copy
import functools
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument

from halfwise._compat import torch_export, torch_kernels
from halfwise._compat.torch_export import HigherOrderOperator
from halfwise._core import Outputs, first_line, type_name
from halfwise.conversion import _variants
from halfwise.conversion._examples import Example, Feed
from halfwise.conversion._export import _archive, _calls, _original, _programs, _saving, _trial
from halfwise.conversion._export._capture import capture, defaults
from halfwise.conversion._export._describe import describe, identity
from halfwise.conversion._export._edit import ExportEditor
from halfwise.conversion._export._outputs import Labels
from halfwise.conversion._export._plain_caches import PlainCaches
from halfwise.conversion._export._state import as_buffers
from halfwise.conversion._graph import Value
from halfwise.conversion._plan import Options, Plan
from halfwise.conversion._ranges import Ranges
from halfwise.conversion._rewrite import rewrite
from halfwise.conversion._source import MARK, Built
from halfwise.conversion._time_limit import TookTooLong, seconds_allowed
from halfwise.policy import Trait


class ExportSource:
    def __init__(
        self,
        model: nn.Module | ExportedProgram | Path,
        examples: list[Example],
        options: Options,
        dynamic_shapes: Any,
    ) -> None:
        self.notes: list[str] = []
        self._dtype, self._time_limit = options.policy.dtype, options.time_limit
        self._files = [model] if isinstance(model, Path) else []
        self._opened = None
        if isinstance(model, Path):
            self._opened = _archive.load(model)
            model, self.notes = self._opened.program, self._opened.notes
        self.converted_to = _mark_of(model)
        self._caches = None
        if isinstance(model, nn.Module):
            exported, examples, self._caches = capture(model, examples, dynamic_shapes, self.notes)
        else:
            exported = model = as_buffers(model)
        self._model = model
        self._program = program = _programs.functional(exported)
        self._fixed = _calls.fixed(program)
        self._fixed += defaults(model, program) if isinstance(model, nn.Module) else []
        names = {node.name for node in _calls.user_inputs(program, program.graph)}
        self._module = _programs.tidied(program.graph_module, names)
        self._state = {**program.state_dict, **program.constants}
        labels = torch_export.spec_paths(program.call_spec.out_spec)
        labels = self._caches.labelled(labels) if self._caches else labels
        signature = program.graph_signature
        self.graph = describe(self._module, signature, self._state, self._dtype, labels)
        self._signature, self._labels = _calls.Signature(program), Labels(program, labels)
        self._inputs = _calls.user_inputs(program, self._module.graph)
        self.inputs = [described for described in map(_calls.described, self._inputs) if described]
        self.examples = {
            f"example {n}": self._signature.feed(_calls.tensors(e), self._inputs, f"Example {n}")
            for n, e in enumerate(examples, 1)
        }
        self._halves: dict[Any, Tensor] = {}
        self._tried: set[str] = set()

    def stored_sample(self) -> dict[str, Feed]:
        if self._program.example_inputs is None:
            return {}
        flat = _calls.tensors(torch_export.flatten(self._program.example_inputs)[0])
        if not any(value.any() for value in flat if isinstance(value, Tensor)):
            return {}  # It only gives the shapes, as in a file that halfwise saved.
        args, kwargs = self._signature.call(flat)
        sample = self._signature.feed((*args, *kwargs.values()), self._inputs, "It")
        return {"the stored sample": sample}

    def reference(self, examples: dict[str, Feed]) -> list[Any]:
        module = ExportEditor(self._module, self._dtype).finish()
        return [self._untouched(module, name, feed) for name, feed in examples.items()]

    def measure(self, examples: dict[str, Feed]) -> tuple[list[Any], Ranges]:
        ranges: dict[Value, float] = {}

        def record(value: Value, tensor: Tensor) -> None:
            if value not in ranges or tensor.numel() > value.size:
                value.shape = tuple(tensor.shape)
            sizes = tensor.abs().nan_to_num_(0, 0, 0)
            ranges[value] = max(ranges.get(value, 0.0), sizes.max().item() if sizes.numel() else 0)

        editor = ExportEditor(self._module, self._dtype)
        for value in self.graph.values:
            if value.kind == "float32" and value.contents is None and value.castable:
                node = editor.places[value.key[0]]
                last = (
                    node.graph.find_nodes(op="placeholder")[-1]
                    if node.op == "placeholder"
                    else node
                )
                with node.graph.inserting_after(last):
                    node.graph.call_function(_named(functools.partial(record, value)), (node,))
        module = editor.finish()
        return [self._untouched(module, name, feed) for name, feed in examples.items()], ranges

    def run(self, plan: Plan, examples: dict[str, Feed], quick: bool) -> list[Any]:
        """Run slow half products in float32. Unless `quick`, one example runs as converted."""
        editor = self._edited(plan)
        for node in () if torch_kernels.cpu_multiplies(self._dtype) else plan.half:
            if node.is_product and node.op not in Trait.RECURRENT:
                call = editor.places[node.key]
                if call.meta["val"].is_cpu:
                    call.target = _named(functools.partial(_widened, call.target, self._dtype))
        fast = editor.finish()
        real = fast if quick else self._edited(plan).finish()
        smallest = None if quick else _variants.smallest(examples)
        try:
            return [self._run(real if n == smallest else fast, e) for n, e in examples.items()]
        except (RuntimeError, IndexError):  # The original ran: rounding has moved a shape or index.
            return []

    def labelled(self, outputs: Any) -> Outputs:
        return self._labels(outputs)

    def build(self, plan: Plan) -> Built:
        editor, old = self._edited(plan, is_draft=False), self._program
        module = editor.finish()
        outputs = [copy.copy(spec) for spec in old.graph_signature.output_specs]
        signature = ExportGraphSignature(copy.deepcopy(old.graph_signature.input_specs), outputs)
        results: Any = module.graph.output_node().args[0]
        for output, result in zip(outputs, results, strict=True):
            if isinstance(output.arg, TensorArgument):
                output.arg = TensorArgument(result.name)
        if mark := self.converted_to or (self._dtype.itemsize == 2 and type_name(self._dtype)):
            for node in [n for n in module.graph.nodes if n.op == "call_function"][-1:]:
                node.meta["custom"] = {**node.meta.get("custom", {}), MARK: mark}
        state, copies = dict(self._state), dict[Any, Tensor]()
        for spec, node in zip(signature.input_specs, module.graph.nodes, strict=False):
            if isinstance(tensor := state.get(spec.target or ""), Tensor):
                if (key := identity(tensor)) not in copies:
                    own = self._typed(tensor, node)
                    copies[key] = own.detach().clone() if own is tensor else own
                if isinstance(tensor, nn.Parameter) and not isinstance(copies[key], nn.Parameter):
                    copies[key] = nn.Parameter(copies[key], tensor.requires_grad)
                state[str(spec.target)] = copies[key]
        inputs = _calls.user_inputs(old, module.graph)
        example = old.example_inputs
        if example is not None:
            flat, nesting = torch_export.flatten(example)
            example = torch_export.unflatten([*map(self._input, flat, inputs)], nesting)
        parts = {k: state[k] for k in old.state_dict}, {k: state[k] for k in old.constants}
        program = torch_export.rebuilt(old, module, signature, parts, example)
        cache = {node.name for node in plan.cache.nodes if node in plan.half} if plan.cache else ()
        return Built(
            functools.partial(_callable, program, _calls.Signature(program, cache), self._caches),
            functools.partial(_saving.save, program, self._opened, self._files),
            _bytes(self._state),
            _bytes(state),
            editor.casts,
            [*map(str, _calls.with_bounds(program, inputs))],
            self._fixed,
        )

    def close(self) -> None:
        self._halves.clear()

    @functools.cached_property
    def _guarded(self) -> nn.Module:
        """The program as it was exported, which knows the sizes and arguments that it takes."""
        with _original.quiet():
            program = self._model if isinstance(self._model, ExportedProgram) else self._program
            return program.module()

    def _untouched(self, module: fx.GraphModule, name: str, feed: Feed) -> list[Any]:
        """Return the user's model's outputs, after the changes of state that `module` gives."""
        failure, call = f"The model fails on {name}", self._signature.call([*feed.values()])
        if self._files:
            self._try(module, feed, failure)
        try:
            own = self._run(module, feed)  # This goes first, since it has a time limit.
        except (RuntimeError, IndexError, TypeError, AssertionError) as error:
            raise ValueError(f"{failure}: {first_line(error)}") from error
        wanted = _original.outputs(self._guarded, _calls.tensors(call), failure)
        if isinstance(self._model, nn.Module) and self._caches is not None:
            with _original.evaluating(self._model), self._caches.applied(self._model):
                wanted = _original.outputs(self._model, call, failure)
        return [*own[: len(own) - len(wanted)], *wanted]

    def _try(self, module: fx.GraphModule, feed: Feed, failure: str) -> None:
        """Run a file's graph within limits, once for each shape of its inputs."""
        shapes = str([getattr(value, "shape", value) for value in feed.values()])
        tensors = [v for v in (*self._state.values(), *feed.values()) if isinstance(v, Tensor)]
        if shapes not in self._tried and all(t.is_cpu for t in tensors):  # A fork has no GPU.
            size = _bytes(self._state) + _bytes(feed)
            seconds = seconds_allowed(self._time_limit, _has_loop(module), size)
            _trial.check(functools.partial(self._run, module, feed), size, seconds, failure)
            self._tried.add(shapes)

    def _edited(self, plan: Plan, is_draft: bool = True) -> ExportEditor:
        rewrite(self.graph, plan, editor := ExportEditor(self._module, self._dtype, is_draft))
        return editor

    def _typed(self, tensor: Any, node: fx.Node) -> Any:
        """Return a weight in the type that a placeholder now has."""
        if not isinstance(tensor, Tensor) or tensor.dtype == node.meta["val"].dtype:
            return tensor
        if (key := identity(tensor)) not in self._halves:
            self._halves[key] = tensor.detach().to(self._dtype)
        return self._halves[key]

    def _input(self, value: Any, node: fx.Node) -> Any:
        return value.to(node.meta["val"].dtype) if isinstance(value, Tensor) else value

    def _run(self, module: fx.GraphModule, feed: Feed) -> list[Any]:
        signature, given = self._program.graph_signature, iter(feed.values())
        flat = [
            self._input(next(given), node)
            if spec.kind is InputKind.USER_INPUT
            else self._typed(self._state.get(spec.target or ""), node)
            for spec, node in zip(signature.input_specs, module.graph.nodes, strict=False)
        ]
        size = _bytes(self._state) + _bytes(feed)
        with _programs.repeatable(), _timed(module, seconds_allowed(self._time_limit, True, size)):
            results = zip(signature.output_specs, module.forward(*flat), strict=True)
        kept = OutputKind.USER_OUTPUT, OutputKind.BUFFER_MUTATION, OutputKind.USER_INPUT_MUTATION
        return _programs.leaves([result for spec, result in results if spec.kind in kept])


@contextlib.contextmanager
def _timed(module: fx.GraphModule, seconds: float) -> Iterator[None]:
    """Stop a loop that runs for too long. Nothing else in a program can go on without end."""
    end = time.monotonic() + seconds

    def check(*_: object) -> None:
        if time.monotonic() > end:
            raise TookTooLong(seconds)

    with contextlib.ExitStack() as hooks:
        for inner in _programs.modules(module):
            for node in inner.graph.nodes:
                if isinstance(node.target, HigherOrderOperator) and "while" in node.target.name():
                    condition = getattr(inner, node.args[0].target)
                    hooks.callback(condition.register_forward_pre_hook(check).remove)
        yield


def _has_loop(module: fx.GraphModule) -> bool:
    targets = (node.target for inner in _programs.modules(module) for node in inner.graph.nodes)
    return any(isinstance(t, HigherOrderOperator) and "while" in t.name() for t in targets)


def _named(function: Any) -> Any:
    """A graph's code calls each of its targets by name."""

    def step(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return step


def _widened(op: Any, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Tensor:
    wide = torch_export.map_only(
        Tensor, lambda t: t.float() if t.dtype == dtype else t, (args, kwargs)
    )
    return op(*wide[0], **wide[1]).to(dtype)


def _mark_of(model: nn.Module | ExportedProgram) -> str | None:
    nodes = model.graph.nodes if isinstance(model, ExportedProgram | fx.GraphModule) else ()
    return next(filter(None, (node.meta.get("custom", {}).get(MARK) for node in nodes)), None)


def _bytes(state: dict[str, Any]) -> int:
    tensors = {identity(t): t for t in state.values() if isinstance(t, Tensor)}
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors.values())


def _callable(
    program: ExportedProgram, signature: _calls.Signature, caches: PlainCaches | None
) -> nn.Module:
    with warnings.catch_warnings(action="ignore"):
        module = program.module()
    for name in "train", "eval":  # Export makes these raise, but there is no mode left to change.
        vars(module).pop(name, None)
    if caches:
        caches.restore(module, signature)
    else:
        module.register_forward_pre_hook(signature, prepend=True, with_kwargs=True)
    return module.eval()
