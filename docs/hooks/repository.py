"""MkDocs hooks that let the same Markdown read well in the repository and on the site.

The README becomes the home page. Any other file outside docs/ that a page links to becomes a page too.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[2]
LANGUAGES = {".py": "python", ".sh": "sh", ".yaml": "yaml"}
_LINK = re.compile(r"(?<=\]\()(?!https?:|#)([^)\s#]+)(?=[^)\s]*\))")


def place_of(path: str) -> str:
    """On the site, of a path from the repository's root."""
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/") or path.endswith((".md", ".ipynb")):
        return path.removeprefix("docs/")
    return f"{path}.md"


def targets(page: str, text: str) -> list[str]:
    return [posixpath.normpath(f"{page}/../{link}") for link in _LINK.findall(text)]


def as_page(path: Path) -> str:
    """A file of code, or a folder of them."""
    parts = [f"# {path.relative_to(ROOT).as_posix()}"]
    for one in sorted(one for one in path.iterdir() if one.suffix in LANGUAGES) if path.is_dir() else [path]:
        parts += [f"## {one.name}"] * path.is_dir()
        parts.append(f"````{LANGUAGES.get(one.suffix, 'text')}\n{one.read_text('utf-8')}````")
    return "\n\n".join(parts)


def listed(nav: object) -> set[str]:
    if isinstance(nav, str):
        return {nav}
    return {page for entry in (nav.values() if isinstance(nav, dict) else nav) for page in listed(entry)}


def on_config(config):
    guides, known = next(entry["Guides"] for entry in config.nav if "Guides" in entry), listed(config.nav)
    guides += sorted(path.name for path in (ROOT / "docs").glob("*.md") if path.name not in known)


def on_files(files, config):
    pages = ["README.md", *(f"docs/{file.src_uri}" for file in files.documentation_pages() if not file.generated_by)]
    outside = {"README.md"}
    for page in pages:  # It grows.
        for path in targets(page, (ROOT / page).read_text("utf-8")):
            if not path.startswith("docs/") and path not in outside:
                outside.add(path)
                pages += [path] * path.endswith(".md")
    for path in sorted(outside):
        content = (ROOT / path).read_text("utf-8") if path.endswith((".md", ".ipynb")) else as_page(ROOT / path)
        files.append(File.generated(config, place_of(path), content=content, inclusion=InclusionLevel.NOT_IN_NAV))


def on_page_markdown(markdown, page, **_):
    place = page.file.src_uri
    source = "README.md" if place == "index.md" else f"docs/{place}" if not page.file.generated_by else place
    if not (ROOT / source).exists():
        return markdown

    def moved(link: re.Match[str]) -> str:
        return posixpath.relpath(
            place_of(posixpath.normpath(f"{source}/../{link[0]}")), posixpath.dirname(place) or "."
        )

    def unescaped(row: re.Match[str]) -> str:
        """GitHub needs a backslash before a bar in a table's code, and MkDocs would show it."""
        return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row[0])

    parts = re.split(r"(?ms)(^```.*?^```$)", markdown)
    parts[::2] = (re.sub(r"(?m)^\|.*", unescaped, _LINK.sub(moved, prose)) for prose in parts[::2])
    return "".join(parts)
