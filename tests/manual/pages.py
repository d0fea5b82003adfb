"""A Markdown page's snippets, links and anchors."""

import ast
import collections
import functools
import itertools
import re
from dataclasses import dataclass

from markdown_it import MarkdownIt

from tests import ROOT

NEEDS = ("gpu", "cluster", "network")


@dataclass
class Snippet:
    page: "Page"
    line: int
    text: str
    needs: str | None = None
    raises: str | None = None

    def __post_init__(self):
        if self.needs and self.needs not in NEEDS:
            raise ValueError(f"{self} needs {self.needs!r}, which is none of {NEEDS}.")

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def tree(self):
        # With the page's own line numbers, so that a traceback shows the right text.
        return ast.parse("\n" * self.line + self.text, self.page.path)

    @property
    def code(self):
        return compile(self.tree, self.page.path, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


class Page:
    def __init__(self, path):
        self.path = path

    def __str__(self):
        return str(self.path.relative_to(ROOT) if ROOT in self.path.parents else self.path.name)

    @functools.cached_property
    def tokens(self):
        return MarkdownIt().enable("table").parse(self.path.read_text(encoding="utf-8"))

    @functools.cached_property
    def snippets(self):
        found = []
        for before, token in itertools.pairwise([None, *self.tokens]):
            if token.type == "fence" and token.info.split()[:1] in (["python"], ["py"]):
                comment = before.content if before and before.type == "html_block" else ""
                marks = dict(re.findall(r"<!-- (needs|raises): (.*?) -->", comment))
                found.append(Snippet(self, token.map[0] + 1, token.content, **marks))
        return found

    @property
    def links(self):
        inline = (child for token in self.tokens for child in token.children or ())
        return [link for t in inline if (link := t.attrGet("href") or t.attrGet("src"))]

    @property
    def anchors(self):
        """As GitHub makes them from the headings."""
        seen = collections.Counter()
        for opening, heading in itertools.pairwise(self.tokens):
            if opening.type == "heading_open":
                text = "".join(child.content for child in heading.children)
                seen[re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")] += 1
        return {f"{slug}-{n}" if n else slug for slug in seen for n in range(seen[slug])}
