"""Matching module paths against a policy's `modules`, without trying every pattern on each path."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from halfwise._core import suggest
from halfwise.policy._rules import enclosing, specificity

# As `fnmatch` reads them: a `]` that comes first in a set is a member of it.
_WILDCARD = re.compile(r"\[!?+\]?+[^\]]*\]|[*?\[]")
# Only this many unmatched patterns are compared with every path to find a suggestion. The others
# are compared with a shortlist.
_FULL_SEARCHES = 8
_SHORTLIST = 32


class ModulePatterns:
    """A policy's `modules`, with each glob filed under some text that its matches must contain."""

    def __init__(self, modules: Mapping[str, str]) -> None:
        self._modules = modules
        literals = {p: parts for p in modules if len(parts := _WILDCARD.split(p)) > 1}
        uses = Counter(text for parts in literals.values() for text in parts)
        self._names = modules.keys() - literals.keys()
        self._globs: dict[str, list[str]] = {}
        for glob, parts in literals.items():
            rarest = min(parts, key=lambda text: (not text, uses[text], -len(text)))
            self._globs.setdefault(rarest, []).append(glob)
        self._lengths = set(map(len, self._globs))

    def rule(self, path: str) -> str | None:
        """Return the rule for the module at `path`, which may come from a module around it."""
        globs = self._candidates(path)
        taken: set[str] = set()
        best = None
        for name in enclosing(path):
            # `a.*` matches `a.b.c` too, but it took effect at `a.b`, where `a.b` beats it.
            if new := self._matching(name, globs - taken) - taken:
                best = max(new, key=specificity)
                taken |= new
        return None if best is None else self._modules[best]

    def matched(self, paths: Iterable[str]) -> set[str]:
        """Return the patterns that match any of `paths`."""
        found: set[str] = set()
        for path in paths:
            if len(found) == len(self._modules):
                break
            found |= self._matching(path, self._candidates(path) - found)
        return found

    def _candidates(self, path: str) -> set[str]:
        """Return the globs that might match `path`, or the path of a module around it."""
        texts = {path[at : at + n] for n in self._lengths for at in range(len(path) - n + 1)}
        return {glob for text in texts for glob in self._globs.get(text, ())}

    def _matching(self, path: str, globs: Iterable[str]) -> set[str]:
        return {glob for glob in globs if fnmatchcase(path, glob)} | ({path} & self._names)


def unmatched_modules(modules: Mapping[str, str], paths: Iterable[str]) -> list[str]:
    """Return a message for each pattern that matches none of `paths`."""
    paths = sorted(set(paths))
    matched = ModulePatterns(modules).matched(paths)
    unmatched = [pattern for pattern in modules if pattern not in matched]
    with_part = defaultdict(list)
    for path in paths if len(unmatched) > _FULL_SEARCHES else ():
        for part in set(path.split(".")):
            with_part[part].append(path)

    def hint(number: int, pattern: str) -> str:
        if number < _FULL_SEARCHES or len(paths) <= _SHORTLIST:
            return suggest(pattern, paths)
        # The paths that share the pattern's rarest part, which is mostly its layer's number.
        groups = [with_part[part] for part in pattern.split(".") if part in with_part]
        return suggest(pattern, min(groups, key=len)[:_SHORTLIST]) if groups else ""

    return [
        f"The policy's module pattern {pattern!r} matches no module.{hint(number, pattern)}"
        for number, pattern in enumerate(unmatched)
    ]
