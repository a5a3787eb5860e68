"""MkDocs hooks that bring the rest of the repository into the site.

Links are written to work in the repository. Each file or folder outside docs/ that one leads to
becomes a page here, and the link is pointed at that.
"""

import ast
import logging
import os
import re
from pathlib import Path

from markdown_it import MarkdownIt
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
# The pages from outside docs/ that the navigation lists.
NAMED = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "changelog.md",
    ROOT / "examples": "examples.md",
}
# Code is matched only to step over it: `table[op](x)` is no link.
LINK = re.compile(r"(`+).*?\1|\]\((?!\w+:|/)(?P<path>[^)#\s]+)", re.S)
GITHUB = MarkdownIt("commonmark").enable("table")
log = logging.getLogger("mkdocs.hooks")


def site_path(source: Path) -> str:
    if source.is_relative_to(DOCS):
        return source.relative_to(DOCS).as_posix()
    return NAMED.get(source) or f"files/{source.relative_to(ROOT).as_posix()}.md"


def summary(source: Path) -> str:
    text = ast.get_docstring(ast.parse(source.read_text("utf-8"))) or ""
    return " ".join(text.partition("\n\n")[0].split())


def markdown_of(source: Path) -> str:
    """Return a page for a file or a folder, with links that start from the folder that holds it."""
    if source.is_dir():
        items = (
            f"- [{each.name}]({source.name}/{each.name}): {summary(each)}"
            for each in sorted(source.glob("*.py"))
        )
        return "\n".join([f"# {source.name.capitalize()}\n", *items])
    text = source.read_text("utf-8")
    if source.suffix == ".md":
        return text
    language = source.suffix.removeprefix(".") or "text"
    return f"# {source.relative_to(ROOT).as_posix()}\n\n````{language}\n{text}\n````"


def relinked(source: Path, targets: list[Path]) -> str:
    """Return the page with the site's links, and add what they lead to to `targets`."""

    def relink(match: re.Match[str]) -> str:
        target = (source.parent / (match["path"] or "")).resolve()
        if not (match["path"] and target.exists() and target.is_relative_to(ROOT)):
            # A missing file's name could be a page's on the site, and hide that it is missing.
            return f"](missing/{match['path']}" if match["path"] else match[0]
        if target not in targets:
            targets.append(target)
        return "](" + os.path.relpath(site_path(target), Path(site_path(source)).parent)

    return LINK.sub(relink, markdown_of(source))


def on_files(files: Files, config: MkDocsConfig) -> Files:
    sources = [*NAMED, *(DOCS / file.src_uri for file in files.documentation_pages())]
    for source in sources:  # It grows as links are found.
        name = site_path(source)
        if not name.endswith(".md"):
            continue
        if file := files.get_file_from_path(name):
            files.remove(file)
        is_listed = source in NAMED or source.is_relative_to(DOCS)
        inclusion = InclusionLevel.INCLUDED if is_listed else InclusionLevel.NOT_IN_NAV
        text = relinked(source, sources)
        files.append(File.generated(config, name, content=text, inclusion=inclusion))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.src_uri.startswith("files/"):
        page.meta["search"] = {"exclude": True}  # Whole programs would match every query.
    if page.file.src_uri == "api.md":  # Its signatures are "text" since they cannot be run.
        return markdown.replace("```text", "```python")
    return markdown


def on_page_content(html: str, page: Page, **_: object) -> str:
    """Warn where MkDocs, whose Markdown is stricter than GitHub's, has run blocks together."""
    expected = GITHUB.render(page.markdown)
    for tag in "<li>", "<tr>", "<pre>":
        if html.count(tag) != expected.count(tag):
            log.warning(
                f"{page.file.src_uri} has {html.count(tag)} {tag} on the site, and "
                f"{expected.count(tag)} on GitHub. Put a blank line around each list and table, "
                "and indent a block inside a list by four spaces."
            )
    return html
