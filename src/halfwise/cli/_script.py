"""Running a script as `python script.py` would."""

import builtins
import importlib.machinery
import itertools
import os
import sys
import types
from collections.abc import Sequence
from pathlib import Path

import torch

from halfwise import diagnosis
from halfwise.cli._terminal import InputError

_OURS = tuple(os.path.dirname(file) + os.sep for file in (__file__, diagnosis.__file__))
# Frames in these files only lead into the audit or out of it, so they are hidden with ours.
_TORCH_WRAPPERS = tuple(
    os.path.join(os.path.dirname(torch.__file__), *name.split("/"))
    for name in ("_compile.py", "_dynamo/eval_frame.py", "_ops.py")
)


def load(script: str) -> types.CodeType:
    """Compile a script, or say why it cannot be."""
    path = Path(script).absolute()
    try:
        if path.is_dir():
            raise InputError(f"{script or '.'} is a folder. Name the script in it.")
        source = path.read_bytes()
        if path.suffix.lower() == ".ipynb":
            raise InputError(f"{script} is a notebook. In a cell, use: with hw.audit() as report:")
        return compile(source, str(path), "exec", dont_inherit=True)
    except OSError as error:
        raise InputError(f"Cannot read {script}: {error.strerror}.") from None
    except SyntaxError as error:
        line = f", line {error.lineno}" if error.lineno else ""
        raise InputError(f"{script}{line}: {type(error).__name__}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{script} is not a Python script: {error}") from None


def execute(code: types.CodeType, argv: Sequence[str]) -> None:
    """Run the code as `__main__`. Nothing is undone, for its threads and exit handlers go on."""
    file = code.co_filename
    main = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", file)
    vars(main).update(
        __file__=file, __cached__=None, __loader__=loader, __builtins__=builtins, __annotations__={}
    )
    sys.modules["__main__"] = main
    sys.argv = list(argv)
    if not sys.flags.safe_path:
        sys.path[:1] = [os.path.dirname(os.path.realpath(file))]
    exec(code, vars(main))


def show_traceback(error: BaseException) -> None:
    """Print an error as the interpreter would have, had there been no audit."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        if (each := pending.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            each.__traceback__ = _without_our_frames(each.__traceback__)
            pending += [each.__cause__, each.__context__]
            pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except (Exception, SystemExit):  # The script's own hook must not cost it the report.
        sys.__excepthook__(type(error), error, error.__traceback__)


def _without_our_frames(trace: types.TracebackType | None) -> types.TracebackType | None:
    entries, kept = [], []
    while trace is not None:
        entries.append(trace)
        trace = trace.tb_next
    for _, group in itertools.groupby(
        entries, lambda entry: _is_in(entry, _OURS + _TORCH_WRAPPERS)
    ):
        stretch = list(group)
        if not any(_is_in(entry, _OURS) for entry in stretch):
            kept += stretch
    for entry in reversed(kept):
        trace = types.TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace


def _is_in(entry: types.TracebackType, places: tuple[str, ...]) -> bool:
    return entry.tb_frame.f_code.co_filename.startswith(places)
