"""Naming files without the folders above them, for reports that are read on other machines.

A report from one system may be saved on another, so both kinds of separator count everywhere.
"""

import os
import re
import sys
from collections.abc import Collection

_ROOT = r"""
    (?: (?:\b[a-z]++:)?/{3,}+  # a URL of a local file
      | (?:\\++[?.]\\++)?[A-Za-z]:(?:\\++|/)
      | \\{2,}+(?=[\w?][\w.$\\-]{2})  # a network share
      | (?:~[\w-]*+|\.\.?)[\\/]++
      | / )
"""
_LETTER = r"""(?:[^\s\\/:"'<>|*]|(?<=\w)'(?=\w))"""
# A folder's name may have a few words, unless the first is a file's name or ends a clause.
_FOLDER = rf"""
    (?: (?!{_LETTER}*\.[A-Za-z]\w{{0,11}}[ ]) {_LETTER}++ (?<![.,;)\]]) (?:[ ]{_LETTER}++){{1,5}}+
      | {_LETTER}++ ) [\\/]++
"""
_PATH = re.compile(
    rf"""
    (?<=(?P<quote>["'])) {_ROOT} (?:(?!(?P=quote)|[ :][/~]|://)[^\n]){{1,4096}}+ (?=(?P=quote))
    | (?:(?<![\w)\]}}.*/\\~%])|(?<=\B-[A-Za-z])|(?<=\\[nt]))
      {_ROOT} (?=[\w.]) (?:{_FOLDER})*+ (?:[^\s\\/:"'<>|,;)\]}}])*+
    """,
    re.VERBOSE,
)
_START = re.compile(_ROOT, re.VERBOSE)
_HOME = re.compile(r".*?/(?:home|users)/[^/]+(?=/|$)|/root(?=/|$)|~[^/]*", re.IGNORECASE)


def relative_source(source: str) -> str:
    """Return `file:line` with the file named from its package."""
    file, colon, line = source.rpartition(":")
    if line.isdigit() and _START.match(file):
        return f"{_relative(file)}{colon}{line}"
    return without_folders(source)


def without_folders(text: str, names: Collection[str] = ()) -> str:
    """Shorten each path in a message. Any of `names` only looks like one, and stays."""

    def replace(match: re.Match[str]) -> str:
        # `/s` and `/weight` are more often units and keys than folders, and give nothing away.
        is_word = re.fullmatch(r"/(?!root\b)\w*\W*", match[0])
        return match[0] if is_word or match[0] in names else _relative(match[0])

    text = _PATH.sub(replace, text)
    # The home folder is known, so it is found even where nothing marks the start of a path.
    home = os.path.expanduser("~")
    return re.sub(rf"{re.escape(home)}\b", "~", text) if len(_parts(home)) > 1 else text


def code_without_folders(line: str) -> str:
    """Shorten the paths in a line's strings and comment. Before those, a slash is a division."""
    start = re.search("[\"'#]", line)
    return line[: start.start()] + without_folders(line[start.start() :]) if start else line


def _relative(path: str) -> str:
    parts = _parts(path)
    for place in reversed(range(len(parts) - 1)):
        if parts[place].lower() in ("site-packages", "dist-packages"):
            return "/".join(parts[place + 1 :])
    home = _HOME.match("/" * (path[0] != "~") + "/".join(parts))
    hidden = len(_parts(home[0])) if home else 0
    if parts[: len(own := _parts(os.path.expanduser("~")))] == own:
        hidden = max(hidden, len(own))
    return "/".join(parts[hidden:][-1 - _package_depth(path) :]) or "~"


def _parts(path: str) -> list[str]:
    return re.findall(r"[^\\/]+", path)


def _package_depth(path: str) -> int:
    """Return how many of the folders above a source file are packages."""
    # Asking about a share that a loaded report names would go out to the network.
    if not path.endswith(".py") or path.startswith(("\\\\", "//")) or not os.path.isfile(path):
        return 0
    folder, depth = os.path.dirname(os.path.abspath(path)), 0
    while os.path.isfile(os.path.join(folder, "__init__.py")) and os.path.basename(folder):
        folder, depth = os.path.dirname(folder), depth + 1
    # A namespace package has no such file, so only the name of an imported module shows it.
    parts = _parts(path.removesuffix(".py").removesuffix("__init__"))
    for count in range(len(parts), 1, -1):
        if getattr(sys.modules.get(".".join(parts[-count:])), "__file__", None) == path:
            return max(depth, count - (not path.endswith("__init__.py")))
    return depth
