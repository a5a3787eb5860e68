"""The commands, their options, and how they fail."""

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Annotated

import torch
import typer

import halfwise
from halfwise import kernels
from halfwise.cli import _audit, _convert, _corpus, _demo, _info
from halfwise.cli._terminal import InputError, complain
from halfwise.cli._training import Recipe
from halfwise.ops import cpu_multiplies

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def run(arguments: Sequence[str] | None) -> None:
    """Run the command that `arguments` name, or else the process's own."""
    app(arguments, prog_name="halfwise")


@app.callback(invoke_without_command=True)
def _start(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Mixed precision for PyTorch."""
    if version or context.invoked_subcommand is None:
        print(f"halfwise {halfwise.__version__}" if version else context.get_help())
        raise typer.Exit


@app.command()
def demo(
    text: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help=f"Plain text to learn, up to {_corpus.MOST_MEGABYTES} MB. "
            "By default, Python's documentation.",
        ),
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The text's encoding, if it is not UTF-8, -16 or -32."),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="bfloat16 (the default) or float16."),
    ] = None,
    weights: Annotated[
        str | None,
        typer.Option(
            metavar="MODE", help="halfwise's weights: float32, master (the default) or stochastic."
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help=f"Train this many steps, however long they take. By default training stops "
            f"after {Recipe.steps} steps or {_demo.SECONDS:g} seconds.",
        ),
    ] = None,
    width: Annotated[
        int, typer.Option(min=32, max=1024, metavar="N", help="Model width, a multiple of 32.")
    ] = Recipe.width,
    batch_size: Annotated[
        int,
        typer.Option(
            min=1, max=256, metavar="N", help=f"Passages of {_corpus.CONTEXT} tokens in a step."
        ),
    ] = Recipe.batch_size,
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="cpu, cuda or cuda:N. By default, cuda if there is one."),
    ] = None,
) -> None:
    """Compare float32, torch.autocast and halfwise.

    Trains a small word-level transformer for a few seconds, and runs hw.compare on it.
    """
    with _command():
        with _user_values():
            chosen = _demo.choose_device(device)
            policies = _demo.choose_policies(dtype, weights, chosen)
            recipe = Recipe(steps or Recipe.steps, width, batch_size, chosen)
        if text is None and encoding is not None:
            raise InputError("--encoding describes a file. Name one with --text.")
        corpus = _corpus.python_documentation() if text is None else _corpus.read(text, encoding)
        rivals = None if dtype is None and weights is None else policies
        _demo.run(corpus, recipe, policies[-1], rivals, is_timed=steps is None)


@app.command(context_settings={"allow_interspersed_args": False})
def audit(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python script, unmodified.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ARGS]...", help="The script's own: all that follows its name."),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop the script after this many steps.")
    ] = None,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the report as a page, with a chart.")
    ] = None,
    json: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the report as JSON.")
    ] = None,
    policy_out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the fixes as one policy, in TOML.")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="Forecast float16 or bfloat16 from a float32 run."),
    ] = None,
) -> None:
    """Find the op that breaks a half-precision run.

    Runs a script as python would, and reports even if it fails. The exit status is 0 if it is
    clean, 1 if there are findings or the script fails, and 2 for misuse.
    """
    # Not under `_command`: the script's warnings and output must be left alone.
    outputs = {"--html": html, "--json": json, "--policy-out": policy_out}
    try:
        status = _audit.run([script, *(arguments or ())], steps, target, outputs)
    except InputError as error:
        complain(error)
        status = _audit.MISUSE
    raise typer.Exit(status)


@app.command()
def convert(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A float32 .onnx or .pt2 file.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="OUT", help="Where to write the result.")
    ],
    examples: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE",
            help="An .npz or .safetensors file of inputs, by name. Repeat it for more. "
            "Without any, a .pt2 file's own sample is used, or only the weights become half.",
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="float16 (the default) or bfloat16. Beats the policy's."),
    ] = None,
    tolerance: Annotated[
        float, typer.Option(metavar="X", help="The most error, by the metric, on any example.")
    ] = 1e-2,
    metric: Annotated[
        str, typer.Option(metavar="NAME", help="l2 (relative), kl (for logits) or cosine.")
    ] = "l2",
    runtime: Annotated[
        str,
        typer.Option(metavar="NAME", help="For ONNX: onnxruntime (on CUDA), tensorrt or any."),
    ] = "onnxruntime",
    policy: Annotated[str | None, typer.Option(metavar="FILE", help="A policy, in TOML.")] = None,
    headroom: Annotated[
        float, typer.Option(metavar="X", help="How much larger unseen values may safely be.")
    ] = 8.0,
    time_limit: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="How long the model may run on one example. By default it goes by size.",
        ),
    ] = None,
    float32_weights: Annotated[
        bool, typer.Option("--float32-weights", help="Keep the weights in float32.")
    ] = False,
    float32_cache: Annotated[
        bool, typer.Option("--float32-cache", help="Keep a decoder's cache in float32.")
    ] = False,
    half_io: Annotated[
        bool, typer.Option("--half-io", help="Make float32 inputs and outputs half.")
    ] = False,
    full: Annotated[
        bool, typer.Option("--full", help="List every float32 node in a terminal too.")
    ] = False,
) -> None:
    """Convert a trained model to mixed precision, and check its error."""
    with _command():
        _convert.run(
            model,
            output,
            examples or [],
            policy,
            dtype,
            full,
            tolerance=tolerance,
            metric=metric,
            runtime=runtime,
            headroom=headroom,
            half_weights=not float32_weights,
            half_io=half_io,
            half_cache=not float32_cache,
            time_limit=time_limit,
        )


@app.command()
def info() -> None:
    """Show versions, kernels and half-precision support."""
    with _command():
        _info.show()


@contextlib.contextmanager
def _command() -> Iterator[None]:
    """Check the HALFWISE_* variables, and give a warning or an expected failure one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for file names that it cannot encode
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: complain(f"warning: {message}")
            with _user_values():
                kernels.active()
                halfwise.Policy()
                cpu_multiplies(torch.bfloat16)
            yield
    except (InputError, halfwise.PrecisionError) as error:
        complain(error)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        complain("interrupted.")
        raise typer.Exit(130) from None


@contextlib.contextmanager
def _user_values() -> Iterator[None]:
    """Blame a ValueError on the user's input. Anywhere else it is a bug, and keeps its trace."""
    try:
        yield
    except ValueError as error:
        raise InputError(error) from None
