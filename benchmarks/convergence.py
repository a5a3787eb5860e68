"""Checks that the demo's model learns as well in half precision as in float32."""

import sys
from collections.abc import Iterator

import halfwise as hw
from halfwise.cli._corpus import python_documentation
from halfwise.cli._demo import choose_device
from halfwise.cli._training import Recipe, Run

TOLERANCE = 0.01
SETTINGS = {
    "float16": ("float32", "master"),
    "bfloat16": ("float32", "master", "stochastic"),
}


def rows(recipe: Recipe | None = None) -> Iterator[tuple[str, float, float]]:
    """Yield (setting, held-out loss, its unsigned relative difference from float32's).

    Float32 itself comes first. The default recipe is the demo's, with its 300 steps.
    """
    corpus, recipe = python_documentation(), recipe or Recipe(device=choose_device(None))
    reference = _final_loss(Run(corpus, recipe, hw.Policy("float32")))
    yield "float32", reference, 0.0
    for dtype, modes in SETTINGS.items():
        for weights in modes:
            loss = _final_loss(Run(corpus, recipe, hw.Policy(dtype, weights=weights)))
            yield f"{dtype}, {weights} weights", loss, abs(loss - reference) / reference


def _final_loss(run: Run) -> float:
    for _ in range(run.recipe.steps):
        run.step()
    return run.held_out_loss()


def main() -> int:
    """Print the rows, and return 1 if any misses."""
    print("| setting | held-out loss | difference |\n|---|--:|--:|")
    missed = False
    for setting, loss, difference in rows():
        is_close = difference <= TOLERANCE  # False for NaN
        missed |= not is_close
        verdict = "" if is_close else " MISSED"
        print(f"| {setting} | {loss:.4f} | {difference:.2%}{verdict} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
