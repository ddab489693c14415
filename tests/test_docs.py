"""Every example in the README, the manual and the pages under examples/ runs, and every link resolves.

A page's fenced blocks run in order, in a new directory that contains a copy of `examples/` and, at its root, the
support desk's files, such as `tickets.csv`. The info string of a fence selects the action:

    python                     Runs in the page's shared namespace. It may `await`. A function called `test_*`
                               is then called with no arguments.
    sh                         Each line that calls `adjudge` runs, and must exit 0. Other lines do not run.
    sh title="Exit status 1"   As above, with that expected exit code.
    toml title="rules.toml"    Any other titled block is saved as that file, and does not run.
    text title="Output"        The expected stdout or stderr of the previous executed block. Digits and
                               whitespace may differ, since probabilities vary slightly by processor.

No hosted model is called: each provider's URL and every `--base-url` point to a fake server on loopback.
"""

import ast
import asyncio
import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import types
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

import adjudge
from adjudge import Evidence
from adjudge.cli import main
from harness.fake_server import FakeServer
from scripts.generate_reference import render_reference

REPOSITORY_ROOT = Path(__file__).parent.parent
MANUAL_PAGES = sorted(REPOSITORY_ROOT.glob("docs/**/*.md"))
MARKDOWN_PAGES = [
    *sorted(REPOSITORY_ROOT.glob("*.md")),
    *MANUAL_PAGES,
    *sorted(REPOSITORY_ROOT.glob("examples/**/*.md")),
]
API_REFERENCE_PATH = REPOSITORY_ROOT / "docs/reference.md"
SHELL_LANGUAGES = ("sh", "shell", "bash")


@dataclass(frozen=True)
class CodeBlock:
    page: Path
    line_number: int
    language: str
    options: dict[str, str]
    text: str

    def __str__(self) -> str:
        return f"{self.page.relative_to(REPOSITORY_ROOT)}:{self.line_number}"


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def iter_code_blocks(page):
    for token in parse_page(page):
        if token.type == "fence" and token.info:
            language, *attributes = shlex.split(token.info)
            options = dict(attribute.partition("=")[::2] for attribute in attributes)
            yield CodeBlock(page, token.map[0] + 1, language, options, token.content)


def list_links(page):
    inline_tokens = [child for token in parse_page(page) for child in token.children or ()]
    urls = [urlsplit(url) for child in inline_tokens if (url := child.attrGet("href") or child.attrGet("src"))]
    return [
        ((page.parent / unquote(split_url.path)).resolve() if split_url.path else page, split_url.fragment)
        for split_url in urls
        if not split_url.scheme
    ]


def list_anchors(page):
    tokens = parse_page(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_python_block(block, namespace):
    # The padding aligns a traceback's line numbers with those of the page.
    code = compile("\n" * block.line_number + block.text, block.page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(result := eval(code, namespace)):
        asyncio.run(result)
    for name in [name for name in namespace if name.startswith("test_")]:
        namespace.pop(name)()


def run_shell_block(block):
    for line in block.text.replace("\\\n", " ").splitlines():
        if re.search(r"(^|\|)\s*adjudge\b", line):
            command = re.sub(r"(?<=--base-url[ =])\S+", os.environ["TYPESAFE_BASE_URL"], line)
            assert run_command(command) == int(block.options.get("title", "0").removeprefix("Exit status ")), (
                f"{block}: {line}"
            )


def run_command(command):
    if re.search(r"\s[|<>]", command):
        return subprocess.run(["bash", "-o", "pipefail", "-c", command], check=False).returncode
    return main(shlex.split(command, comments=True)[1:])


def normalize_output(text):
    """Replace digits and hashes with 0, and collapse whitespace."""
    return " ".join(re.sub(r"\b[0-9a-f]{8,}\b|\d+", "0", text).split())


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    get_ignored_names = shutil.ignore_patterns(".adjudge", "__pycache__")
    shutil.copytree(REPOSITORY_ROOT / "examples", tmp_path / "examples", ignore=get_ignored_names)
    shutil.copytree(tmp_path / "examples/support_desk", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with FakeServer() as server:
        for name, value in server.get_environment().items():
            monkeypatch.setenv(name, value)
        yield tmp_path


@pytest.fixture
def namespace(monkeypatch):
    """The globals of a registered module, because dataclasses and pickle find a class's module by name."""
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    yield vars(module)
    vars(module).clear()


def get_page_id(page):
    return page.relative_to(REPOSITORY_ROOT).as_posix()


@pytest.mark.parametrize(
    "page",
    [page for page in MARKDOWN_PAGES if page != API_REFERENCE_PATH and any(iter_code_blocks(page))],
    ids=get_page_id,
)
def test_page_examples_run(page, working_directory, namespace, capfd):
    for block in iter_code_blocks(page):
        title = block.options.get("title")
        if title == "Output":
            assert normalize_output(block.text) in normalize_output("".join(capfd.readouterr())), str(block)
        elif title and block.language not in SHELL_LANGUAGES:
            (working_directory / title).write_text(block.text, encoding="utf-8")
        elif block.language == "python":
            capfd.readouterr()
            run_python_block(block, namespace)
        elif block.language in SHELL_LANGUAGES:
            capfd.readouterr()
            run_shell_block(block)


def test_relative_links_resolve():
    broken_links = [
        f"{get_page_id(page)}: {target.name}#{anchor}"
        for page in MARKDOWN_PAGES
        for target, anchor in list_links(page)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]

    assert broken_links == []


def test_index_links_every_page():
    linked_pages = {target for target, _ in list_links(REPOSITORY_ROOT / "docs/index.md")} | {
        REPOSITORY_ROOT / "docs/index.md"
    }

    assert [page.name for page in MANUAL_PAGES if page.resolve() not in linked_pages] == []


def test_overview_lists_public_names():
    overview_text = "".join(
        (REPOSITORY_ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("api.md", "concepts.md")
    )

    assert [name for name in adjudge.__all__ if f"`{name}`" not in overview_text] == []


def test_site_navigation_lists_every_page():
    navigation = tomllib.loads((REPOSITORY_ROOT / "zensical.toml").read_text(encoding="utf-8"))["project"]["nav"]

    assert sorted(re.findall(r"[\w-]+\.md", str(navigation))) == sorted(page.name for page in MANUAL_PAGES)


def test_api_reference_is_current():
    assert API_REFERENCE_PATH.read_text(encoding="utf-8") == render_reference(), "Run `make docs`."


def test_published_schema_is_current():
    published_schema = json.loads((REPOSITORY_ROOT / "docs/schema/evidence-v2.json").read_text(encoding="utf-8"))

    assert published_schema == Evidence.json_schema(), "Run `make schema`."
