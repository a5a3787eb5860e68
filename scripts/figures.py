"""Runs the benchmarks, and rewrites the manual's tables and its chart with what they print.

A comment such as `<!-- layers.py --odd -->` above a table names the benchmark that prints it. If it
ends in `, with bfloat16` or `, without bfloat16`, the table needs that kind of CPU. Give words as
arguments to run only the benchmarks whose names hold one of them.
"""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import torch

from halfwise._core import replacing
from halfwise.ops import cpu_multiplies

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TABLE = r"(?P<title>\|[^|]*\|).*\n(?:\|.*\n)+"
MARK = r"(?P<mark><!-- (?P<command>\w+\.py[^,\n]*)(?:, (?P<cpu>with|without) bfloat16)? -->)"
MARKED = re.compile(rf"^{MARK}\n\n{TABLE}", re.M)


def suits_this_cpu(mark: re.Match[str]) -> bool:
    return mark["cpu"] in (None, "with" if cpu_multiplies(torch.bfloat16) else "without")


def rewritten(page: str, command: str, output: str) -> str:
    """Replace each of a command's tables with the printed one that has the same first cell."""
    printed = {table["title"]: table[0] for table in re.finditer(f"^{TABLE}", output, re.M)}

    def replace(old: re.Match[str]) -> str:
        if old["command"] != command or not suits_this_cpu(old):
            return old[0]
        if old["title"] not in printed:
            sys.exit(f"{command} printed no table that starts with {old['title']}")
        return f"{old['mark']}\n\n{printed[old['title']]}"

    return MARKED.sub(replace, page)


def run(command: str) -> str:
    print(f"Running {command}", flush=True)
    name, *arguments = command.split()
    words = [sys.executable, str(ROOT / "benchmarks" / name), *arguments]
    done = subprocess.run(words, capture_output=True, text=True)
    print(done.stdout, flush=True)
    # A missed target also exits with 1, and its table is wanted. A crash leaves half a table.
    if done.returncode not in (0, 1) or "Traceback (most recent call last)" in done.stderr:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return done.stdout


def main(words: list[str]) -> None:
    marks = (mark for page in PAGES for mark in MARKED.finditer(page.read_text()))
    commands = dict.fromkeys(mark["command"] for mark in marks if suits_this_cpu(mark))
    chosen = [c for c in commands if not words or any(word in c for word in words)]
    if not chosen:
        sys.exit(f"No benchmark for this CPU matches. Choose from: {', '.join(commands)}")
    for command in chosen:
        output = run(command)
        for page in PAGES:
            if (text := rewritten(page.read_text(), command, output)) != page.read_text():
                with replacing(page, "the page") as file:
                    file.write(text.encode())
    runpy.run_path(str(ROOT / "scripts" / "speed_chart.py"), run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
