"""The manual's snippets run, and its links lead somewhere.

A page's Python snippets run in order, in one namespace and an empty folder, with what
`tests/manual/givens` gives that page. They may `await` at the top level. The first snippet of a
guide is a whole program, so it gets the files and none of the names. A comment on the line before
a snippet, which readers do not see, changes how it runs:

    <!-- needs: network -->          or `cluster` or `gpu`: checked, but not run
    <!-- raises: AssertionError -->  must raise that

A page that mentions CUDA in a snippet runs on the simulated GPU, so `gpu` is for what that lacks.
"""

import ast
import asyncio
import builtins
import contextlib
import functools
import inspect
import re
import socket
from urllib.parse import unquote, urlsplit

import pytest

import asyncloader as al
from tests import ROOT
from tests.manual import givens
from tests.manual.pages import Page
from tests.placement.cuda.rigs import TorchRig, simulated

PAGES = [Page(path) for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]]
WITH_CODE = [page for page in PAGES if page.snippets]
RUNNABLE = [page for page in PAGES if not all(snippet.needs for snippet in page.snippets)]
ON_A_GPU = re.compile(r"^[^#\n]*(cuda|Pinned)", re.MULTILINE)
# Python's own look-ups of a host are refused as they happen, but not those of compiled clients.
REACHES_OUT = re.compile(r"://|ray\.init|RayExecutor|from_pretrained|load_dataset")


def run(page, namespace, later_names=()):
    with asyncio.Runner() as runner, contextlib.ExitStack() as closing:
        for snippet in page.snippets:
            if snippet.needs:
                continue
            assert not REACHES_OUT.search(ast.unparse(snippet.tree)), (
                f"{snippet} would reach out. Mark it: <!-- needs: network -->, or cluster"
            )
            before = dict(namespace)
            error = snippet.raises and getattr(builtins, snippet.raises)
            with pytest.raises(error) if error else contextlib.nullcontext():
                if inspect.iscoroutine(result := eval(snippet.code, namespace)):
                    runner.run(result)
            for name, value in namespace.items():
                if isinstance(value, al.DataLoader | al.Pipeline) and value is not before.get(name):
                    closing.callback(value.close)
                    # A constructor reads nothing, so it alone would not show that a loader works.
                    if isinstance(value, al.DataLoader) and not (error or value.stats().batches):
                        runner.run(value.peek())
            for name in later_names:
                namespace.setdefault(name, later_names[name])


def wrong_calls(page):
    """Names below `al` that do not exist, and calls of them that do not fit their parameters."""

    def resolve(node):
        name = ast.unparse(node)
        return eval(name, {"al": al}) if re.fullmatch(r"al(\.\w+)+", name) else None

    for snippet in page.snippets:
        for node in ast.walk(snippet.tree):
            try:
                if isinstance(node, ast.Attribute):
                    resolve(node)
                elif isinstance(node, ast.Call) and (function := resolve(node.func)):
                    taken = inspect.signature(function).parameters
                    signature = inspect.Signature([taken[n] for n in taken if n != "unknown"])
                    signature.bind_partial(*node.args, **{k.arg: k for k in node.keywords if k.arg})
            except (AttributeError, TypeError) as error:
                yield f"{page}:{node.lineno}: {error}"


def broken_links(page):
    anchors = functools.cache(lambda path: Page(path).anchors)
    for link in page.links:
        url = urlsplit(link)
        if url.scheme:
            continue
        target = (page.path.parent / unquote(url.path)) if url.path else page.path
        if not target.exists() or (url.fragment and url.fragment not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", RUNNABLE, ids=str)
def test_the_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"Called {host}"))
    with contextlib.ExitStack() as stack:
        if any(ON_A_GPU.search(snippet.text) for snippet in page.snippets):
            TorchRig(stack.enter_context(simulated(monkeypatch)), monkeypatch)
        names = givens.for_page(str(page).removeprefix("docs/").removesuffix(".md"))
        first = {} if page.path.parent.name == "guides" else names
        run(page, {"__name__": "__main__", **first}, names)


@pytest.mark.parametrize("page", WITH_CODE, ids=str)
def test_every_snippet_compiles_and_calls_what_exists(page):
    assert all(snippet.code for snippet in page.snippets)
    assert list(wrong_calls(page)) == []


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_and_anchors_resolve(page):
    assert list(broken_links(page)) == []


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_names_in_the_text_exist(page):
    for name in re.findall(r"`(al(?:\.\w+)+)", page.path.read_text(encoding="utf-8")):
        assert eval(name, {"al": al}) is not None


def test_the_index_lists_every_page():
    listed = {f"docs/{link}" for link in Page(ROOT / "docs" / "README.md").links}
    assert set(map(str, PAGES)) - listed == {"README.md", "docs/README.md"}


def test_the_page_for_torch_users_names_each_option_of_torch():
    from torch.utils.data import DataLoader

    text = (ROOT / "docs" / "reference/torch.md").read_text(encoding="utf-8")
    assert [
        name for name in inspect.signature(DataLoader).parameters if f"`{name}`" not in text
    ] == []


class TestTheChecks:
    @pytest.fixture
    def page(self, tmp_path):
        def write(text):
            (tmp_path / "page.md").write_text(inspect.cleandoc(text), encoding="utf-8")
            return Page(tmp_path / "page.md")

        return write

    def test_a_snippet_fails_at_its_line_in_the_page_after_the_earlier_ones(self, page):
        text = """
            ```python
            x = 0
            ```
            <!-- needs: gpu -->
            ```python
            x = 1
            ```
            - In a list:
              ```python
              await asyncio.sleep(1 / x)
              ```
        """
        with pytest.raises(ZeroDivisionError) as caught:
            run(page(text), {"asyncio": asyncio})
        last = caught.traceback[-1]
        assert (last.path.name, last.lineno + 1) == ("page.md", 10)

    def test_a_loader_that_is_only_made_must_give_a_batch(self, page):
        text = "```python\nloader = al.DataLoader([0], transform=lambda x: 1 / x)\n```"
        with pytest.raises(ZeroDivisionError):
            run(page(text), {"al": al})

    def test_a_snippet_that_should_raise_must(self, page):
        with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"):
            run(page("<!-- raises: ValueError -->\n```python\npass\n```"), {})

    def test_a_snippet_with_a_url_is_not_run_unmarked(self, page):
        namespace = {}
        with pytest.raises(AssertionError, match="needs: network"):
            run(page("```python\nurl = 's3://bucket/key'\n```"), namespace)
        assert namespace == {}

    def test_an_unknown_mark_is_refused(self, page):
        with pytest.raises(ValueError, match=r"page\.md:2 needs 'luck'"):
            _ = page("<!-- needs: luck -->\n```python\npass\n```").snippets

    def test_a_snippet_that_is_not_run_cannot_misspell(self, page):
        text = """
            <!-- needs: gpu -->
            ```python
            al.DataLoader(data, 8, device="cuda", **options)
            al.DataLoader(data, 8, devise="cuda")
            al.memory.Poled
            ```
        """
        assert [fault.split(":")[1] for fault in wrong_calls(page(text))] == ["4", "5"]

    def test_broken_links_are_found(self, page):
        text = """
            # The `al.rng()`, again
            # The `al.rng()`, again
            [a](#the-alrng-again) [b](page.md#the-alrng-again-1) [c](page.md#gone) ![d](gone.svg)

            | table |
            |---|
            | [e](gone.md) `[f](code.md)` |
        """
        assert list(broken_links(page(text))) == ["page.md#gone", "gone.svg", "gone.md"]


def test_the_architecture_names_every_folder_and_only_real_paths():
    package, text = ROOT / "asyncloader", (ROOT / "docs" / "internals/architecture.md").read_text()
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", text)) - {"asyncloader/"}
    assert [path for path in named if not (package / path).exists()] == []
    assert {f"{path.parent.name}/" for path in package.glob("*/__init__.py")} <= named
