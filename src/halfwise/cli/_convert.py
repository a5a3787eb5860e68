"""`halfwise convert`."""

import os
import sys
from pathlib import Path
from typing import Any

import halfwise
from halfwise._core import refuse_overwrite
from halfwise.cli._terminal import InputError, print_wrapped
from halfwise.conversion import checked_file, read_example_file

_NAMES_IN_A_TERMINAL = 4


def run(
    model: str,
    output: str,
    examples: list[str],
    policy: str | None,
    dtype: str | None,
    full: bool,
    **options: Any,
) -> None:
    try:
        _check_output(
            Path(output), Path(model), [Path(name) for name in (*examples, policy) if name]
        )
        chosen = halfwise.Policy("float16") if policy is None else halfwise.Policy.load(policy)
        chosen = (
            chosen.replace(dtype=dtype, weights="float32", products="half") if dtype else chosen
        )
        calls = [example for name in examples for example in read_example_file(Path(name))]
        result = halfwise.convert(model, calls, policy=chosen, **options)
        result.save(output)
    except OSError as error:
        raise InputError(
            f"{error.filename}: {error.strerror}." if error.filename else error
        ) from None
    except (ValueError, ModuleNotFoundError) as error:
        raise InputError(error) from None
    print(result.report(None if full or not sys.stdout.isatty() else _NAMES_IN_A_TERMINAL))
    print()
    print_wrapped(f"Wrote {output}.")


def _check_output(output: Path, model: Path, others: list[Path]) -> None:
    """Fail before the work, not after it."""
    suffix = checked_file(model, "model", (".onnx", ".pt2"))
    refuse_overwrite(output, [model, *others])
    if suffix == ".onnx":
        refuse_overwrite(Path(f"{output}.data"), others)
    if output.is_dir():
        raise ValueError(f"{output} is a folder. Name a file in it.")
    if not Path(os.path.realpath(output)).parent.is_dir():
        raise ValueError(f"Cannot write {output}: there is no folder {output.parent}.")
    if output.suffix.lower() in {".onnx", ".pt2"} - {suffix}:
        raise ValueError(f"{output}: the format does not change, so name the result {suffix}.")
