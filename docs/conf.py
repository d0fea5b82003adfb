"""Sphinx's settings for `make docs`. The pages are plain Markdown, and read as well in a clone."""

import re

from sphinx.application import Sphinx

project = html_title = "asyncloader"
extensions = ["myst_parser"]
root_doc = "README"
myst_heading_anchors = 4
html_theme = "furo"
html_show_copyright = html_copy_source = False


def add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    """Each part of the index becomes a group in the side bar, with the pages that it lists."""
    if page == root_doc:
        for part in source[0].split("\n## ")[1:]:
            pages = re.findall(r"^\| \[.*?\]\((\S+\.md)\)", part, re.MULTILINE)
            options = [f":caption: {part.splitlines()[0]}", ":hidden:"]
            source[0] += "\n".join(["\n```{toctree}", *options, *pages, "```\n"])


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
