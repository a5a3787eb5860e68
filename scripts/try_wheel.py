"""Builds a Linux wheel as a release does, audits it, and tries it as a user without a compiler.

The commands come from cibuildwheel's configuration, but run on this machine, not in its container.
Each argument is a PyTorch to try it with, such as "torch==2.11.*". The wheel is left in dist/.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RELEASE = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["cibuildwheel"]
TOOLS = ["abi3audit", "auditwheel", "build", "patchelf"]


class Environment:
    """A new virtual environment, which runs commands in its own folder."""

    def __init__(self, folder: Path, requirements: list[str], variables: dict[str, str]) -> None:
        self.folder = folder
        path = os.pathsep.join(filter(None, [str(folder / "bin"), variables.get("PATH")]))
        self.variables = variables | {"PATH": path}
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        print(f"\nInstalling {' '.join(requirements)}", flush=True)
        install = [folder / "bin" / "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*install, "--no-compile", "--only-binary=:all:", *requirements], check=True)

    def run(self, command: str, **paths: Path) -> None:
        words = [word.format(**paths) for word in shlex.split(command)]
        print(f"\n$ {shlex.join(words)}", flush=True)
        subprocess.run(words, cwd=self.folder, env=self.variables, check=True)


def build(folder: Path) -> Path:
    tools = Environment(folder / "tools", TOOLS, dict(os.environ))
    # It builds the wheel from the source archive, which shows that the archive lacks nothing.
    tools.run("python -m build --outdir {built} {project}", built=folder / "built", project=ROOT)
    [wheel] = folder.glob("built/*.whl")
    tools.run(RELEASE["linux"]["repair-wheel-command"], wheel=wheel, dest_dir=folder / "repaired")
    [wheel] = folder.glob("repaired/*.whl")
    if "-abi3-" in wheel.name:
        tools.run("abi3audit --strict --summary {wheel}", wheel=wheel)
    (ROOT / "dist").mkdir(exist_ok=True)
    return Path(shutil.copy(wheel, ROOT / "dist"))


def try_as_user(wheel: Path, torch: str, folder: Path) -> None:
    # With only the environment's own programs on PATH, there is no compiler.
    user = Environment(
        folder, [torch, str(wheel), *RELEASE["test-requires"]], {"HOME": str(folder)}
    )
    user.run("halfwise demo")
    for command in RELEASE["test-command"]:
        user.run(command, project=ROOT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("torches", nargs="+", metavar="TORCH")
    torches = parser.parse_args().torches
    if sys.platform != "linux":
        sys.exit("This needs Linux. Elsewhere, cibuildwheel itself runs without a container.")
    with tempfile.TemporaryDirectory() as folder:
        wheel = build(Path(folder))
    for torch in torches:
        with tempfile.TemporaryDirectory() as folder:
            try_as_user(wheel, torch, Path(folder))
    print(f"\n{wheel.relative_to(ROOT)} works with {' and '.join(torches)}.")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"Failed with status {error.returncode}: {shlex.join(map(str, error.cmd))}")
