"""The manual's pages, and the fenced blocks in them."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md")),
]
_FENCE = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    """CONTRIBUTING.md says what a `note` can be."""

    page: str
    line: int  # of the first line of `text`
    note: str
    language: str
    text: str

    @property
    def file(self):
        return self.note.removeprefix("save as: ") if self.note.startswith("save as: ") else None

    def runs(self, line=""):
        mark = re.fullmatch(r"parse only( `.+?`)?: .+", self.note)
        return not mark or not (any(word in line for word in re.findall("`(.+?)`", mark[1])) if mark[1] else True)

    def commands(self):
        """Its lines, with those that are continued joined, and without comments."""
        lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in self.text.replace("\\\n", " ").splitlines())
        return [line for line in lines if line]


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page):
    text = text_of(page)
    for found in _FENCE.finditer(text):
        yield Block(page, text.count("\n", 0, found.start(3)) + 1, found[1] or "", found[2], found[3])


def prose(page):
    return _FENCE.sub("", text_of(page))


def anchors(page):
    """As GitHub makes them of the headings."""
    found = []
    for heading in re.findall(r"(?m)^#+ (.*)", prose(page)):
        plain = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        found.append(next(one for one in (plain, *(f"{plain}-{n}" for n in range(1, 99))) if one not in found))
    return found


def links(page):
    return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"(?<!\[)`[^`\n]*`(?!\])", "", prose(page)))
