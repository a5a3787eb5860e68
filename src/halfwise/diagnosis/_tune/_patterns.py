"""Naming a set of modules with few patterns."""

import collections
import fnmatch
import re
from collections.abc import Collection, Iterator, Sequence
from glob import escape


def role(path: str) -> str:
    """Return a path with `*` for its numbers, which repeated layers have in common."""
    return re.sub(r"(?<![^._])\d+(?![^.])", "*", path)


def ancestors(path: str) -> Iterator[str]:
    """Yield the paths of the modules around this one, innermost first."""
    while path:
        path = path.rpartition(".")[0]
        yield path


def shortened(named: Collection[str], paths: Sequence[str]) -> list[str]:
    """Return patterns that match `named` and none of the other `paths`."""
    wanted = set(named)
    left, patterns = set(named), []
    verdicts: dict[str, set[str]] = {}

    def matches(pattern: str) -> set[str]:
        if pattern not in verdicts:
            found = set(filter(re.compile(fnmatch.translate(pattern)).match, paths))
            verdicts[pattern] = found if found <= wanted else set()
        return verdicts[pattern] & left

    siblings = _digit_classes(wanted)
    for path in paths:
        if path in left:
            best = max([*_globs(path), *siblings[path]], key=lambda g: len(matches(g)), default="")
            covered = matches(best) if best else set()
            patterns.append(best if len(covered) > 1 and path in covered else escape(path))
            left -= covered if len(covered) > 1 and path in covered else {path}
    return patterns


def _globs(path: str) -> Iterator[str]:
    """Yield globs that match a path, the plainest first."""
    parts = escape(path).split(".")
    if not parts[-1].isdigit() and len(parts) > 1:
        yield from (f"*.{parts[-1]}", f"{parts[0]}.*.{parts[-1]}")
    for place, part in enumerate(parts):
        if role(part) != part:
            yield ".".join([*parts[:place], role(part), *parts[place + 1 :]])
    yield role(escape(path))


def _digit_classes(named: Collection[str]) -> dict[str, list[str]]:
    """Return, for each path, globs such as `block.[67].head` for those that differ in one digit."""
    digits: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for path in named:
        for found in re.finditer(r"\d(?!\d)", path):
            digits[path[: found.start()], path[found.end() :]].append(found[0])
    globs: dict[str, list[str]] = collections.defaultdict(list)
    for (before, after), group in sorted(digits.items()):
        text = "".join(sorted(group))
        if len(text) > 3 and text in "0123456789":
            text = f"{text[0]}-{text[-1]}"
        for digit in group if len(group) > 1 else ():
            globs[before + digit + after].append(f"{escape(before)}[{text}]{escape(after)}")
    return globs
