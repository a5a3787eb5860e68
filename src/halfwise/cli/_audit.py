"""`halfwise audit`."""

import contextlib
import dataclasses
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TextIO

from halfwise import Policy
from halfwise._core import printable
from halfwise.cli import _script
from halfwise.cli._terminal import InputError, console
from halfwise.diagnosis import Report, Summary, audit, counted, render

CLEAN, NOT_CLEAN, MISUSE, INTERRUPTED = 0, 1, 2, 130


class _StepLimitReached(BaseException):
    """Stops the script, and passes through its `except Exception`."""


def run(
    argv: Sequence[str], steps: int | None, target: str | None, names: Mapping[str, str | None]
) -> int:
    """Audit a script, report, and return the exit status. `names` has each output option's file."""
    code = _script.load(argv[0])
    outputs = _checked_outputs(names, Path(argv[0]))
    try:
        Policy()  # The fixes are policies, so a bad HALFWISE_ACCUMULATE would spoil the report.
        watcher = audit(target=target)
    except ValueError as error:
        raise InputError(error) from None

    def stop(finished: int) -> None:
        if steps is not None and finished >= steps:
            raise _StepLimitReached

    watcher._on_step = stop
    # The script may replace these, or fork.
    out, err, process = sys.stdout, sys.stderr, os.getpid()
    width = console().width if out.isatty() else None
    live, ending = None, None
    try:
        with watcher as live:
            _script.execute(code, argv)
    except BaseException as error:
        if live is None or os.getpid() != process:
            raise
        ending = error
    if os.getpid() != process:
        return CLEAN
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    _show_ending(ending, err)

    summary = _with_ending(live._summarise(), ending)
    live._summarise = lambda: summary
    # The files come first, so that a closed pipe cannot cost them.
    results = [_save(live, option, path) for option, path in outputs.items()]
    _write(out, f"\n{render(*live._contents(), width=width)}")
    for _, message in results:
        _write(err, f"halfwise: {printable(message)}")
    if isinstance(ending, KeyboardInterrupt):
        return INTERRUPTED
    if not all(is_fine for is_fine, _ in results):
        return MISUSE
    return NOT_CLEAN if summary.findings or summary.failure is not None else CLEAN


def _checked_outputs(names: Mapping[str, str | None], script: Path) -> dict[str, Path]:
    """Fail before the run, not after it. The paths are absolute, in case the script moves."""
    outputs: dict[str, Path] = {}
    for option, name in names.items():
        if name is None:
            continue
        try:
            path = Path(os.path.realpath(name))
            for other, taken in {"the script": script.resolve(), **outputs}.items():
                if path == taken or (path.exists() and taken.exists() and path.samefile(taken)):
                    raise InputError(
                        f"{option} {name} would overwrite {other}. Choose another name."
                    )
            _check_writable(path, name)
        except OSError as error:
            raise InputError(f"Cannot write {name}: {error.strerror}.") from None
        outputs[option] = path
    return outputs


def _check_writable(path: Path, name: str) -> None:
    if path.is_dir() or name.endswith(("/", os.sep)):
        raise InputError(f"{name or '.'} is a folder. Name a file in it.")
    if path.suffix.lower() == ".py":  # Most likely, the option's own value was left out.
        raise InputError(f"{name} is the name of a script. Choose another for the output.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {name}: there is no folder {path.parent}.")
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise InputError(f"Cannot write {name}: it is read-only, or not an ordinary file.")
    tempfile.TemporaryFile(dir=path.parent).close()


def _show_ending(ending: BaseException | None, err: TextIO) -> None:
    if isinstance(ending, SystemExit):
        if not isinstance(ending.code, int | None):
            _write(err, str(ending.code))
    elif not isinstance(ending, _StepLimitReached | KeyboardInterrupt | None):
        _script.show_traceback(ending)


def _with_ending(summary: Summary, ending: BaseException | None) -> Summary:
    """Add what only the command knows, so that the saved reports say it too."""
    notes = [note.replace('target="float16"', "--target float16") for note in summary.notes]
    summary = dataclasses.replace(summary, notes=notes)
    if isinstance(ending, _StepLimitReached | KeyboardInterrupt):
        how = "stopped by --steps" if isinstance(ending, _StepLimitReached) else "interrupted"
        note = f"The script was {how} after {counted(summary.steps, 'step')}."
        return dataclasses.replace(summary, notes=[*notes, note])
    if ending is None or (isinstance(ending, SystemExit) and ending.code in (None, 0)):
        return summary
    return dataclasses.replace(
        summary, failure=summary.failure or f"{type(ending).__name__}: {ending}"
    )


def _save(report: Report, option: str, path: Path) -> tuple[bool, str]:
    """Write one output. Return whether all is well, and what to tell the user."""
    try:
        if option != "--policy-out":
            report._write(path, f".{option.lstrip('-')}")
        elif report.policy is None:
            return True, f"did not write {path}: no half type was seen. Name one with --target."
        else:
            report.policy.save(path)
    except (OSError, ValueError) as error:
        return False, f"could not write {path}: {getattr(error, 'strerror', None) or error}"
    return True, f"wrote {path}"


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    if not stream.closed:
        stream.write(f"{text}\n".encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
