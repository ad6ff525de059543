"""The manual's examples run, its links lead somewhere, and it leaves nothing out."""

import inspect
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.parse import unquote

import click
import pytest
from commands import Salvor
from run_page import blocks

from salvor_core.cli.group import salvor
from salvor_core.log import EVENT_FIELDS
from salvor_core.specs import HOOK_SPECS

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = sorted(
    page
    for pattern in ("*.md", "docs/**/*.md", "[!.]*/README.md", "plugins-example/*/README.md")
    for page in ROOT.glob(pattern)
)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def name_of(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", read(page), flags=re.M | re.S)


def run_examples(page, folder):
    command = [sys.executable, Path(__file__).with_name("run_page.py"), page]
    env = Salvor(folder).env
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def has_examples(page):
    return any(block.language in ("python", "console") for block in blocks(read(page)))


@pytest.mark.parametrize(
    "page", [p for p in MANUAL if has_examples(p) and p != TUTORIAL], ids=name_of
)
def test_a_page_s_examples_run(page, tmp_path):
    result = run_examples(page, tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(
    os.environ.get("CI") != "true", reason="installs from the package index; set CI=true"
)
@pytest.mark.timeout(600)
def test_the_tutorial_runs_as_written_from_a_clone(tmp_path):
    clone = tmp_path / "salvor"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "build", "tests"))
    result = run_examples(TUTORIAL, clone)
    assert result.returncode == 0, result.stderr


def test_the_tutorial_runs_without_its_installation_steps(tmp_path):
    sections = re.split(r"^(?=## )", read(TUTORIAL), flags=re.M)
    page = tmp_path / "tutorial.md"
    page.write_text("".join(s for s in sections if "$ pip install" not in s), encoding="utf-8")
    result = run_examples(page, tmp_path)
    assert result.returncode == 0, result.stderr
    assert len(Salvor(tmp_path).lines("bank.txt")) == 3


def test_the_readme_s_program_pays_once_across_a_kill(tmp_path):
    [program] = (block for block in blocks(read("README.md")) if block.language == "python")
    shell = Salvor(tmp_path)
    command = [sys.executable, shell.write(program.file, program.text)]
    with subprocess.Popen(command, cwd=tmp_path, env=shell.env) as first:
        shell.await_file("bank.txt", first)
        first.kill()
    assert first.returncode == -signal.SIGKILL
    assert shell.paste("python refund.py").stdout == "Your refund is on its way.\n"
    assert len(shell.lines("bank.txt")) == 1


@pytest.mark.parametrize("session", ["$ echo one\ntwo", "$ echo one", "$ false"])
def test_a_command_that_fails_or_prints_something_else_fails_its_page(session, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```console\n{session}\n```\n")
    result = run_examples(page, tmp_path)
    assert result.returncode == 1 and 'page.md", line 2' in result.stderr


def test_a_wrong_example_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    fences = ("python\nimport asyncio", "py\n?", "python\nassert await asyncio.sleep(0, False)")
    page.write_text("".join(f"```{block}\n```\n" for block in fences))
    result = run_examples(page, tmp_path)
    assert result.returncode == 1 and 'page.md", line 8' in result.stderr


def test_every_hook_is_documented_with_its_arguments():
    signatures = [
        f"`{name}({', '.join(list(inspect.signature(hook).parameters)[1:])})`"
        for specs in HOOK_SPECS
        for name, hook in vars(specs).items()
        if name.startswith("salvor_")
    ]
    assert [line for line in signatures if line not in read("docs/reference/plugins.md")] == []


def command_names(group, ctx, prefix=""):
    for name in group.list_commands(ctx):
        if isinstance(command := group.get_command(ctx, name), click.Group):
            yield from command_names(command, ctx, f"{prefix}{name} ")
        else:
            yield prefix + name


def test_every_command_is_documented(monkeypatch):
    monkeypatch.setenv("SALVOR_PLUGINS", "")  # The built-in plugins alone.
    names = list(command_names(salvor, click.Context(salvor)))
    assert {"graph run", "mock-model"} <= set(names)
    assert [
        n
        for n in names
        if not re.search(rf"^\| `{n}[ `]", read("docs/reference/commands.md"), re.M)
    ] == []


def test_every_event_kind_is_documented():
    assert [kind for kind in EVENT_FIELDS if f"`{kind}`" not in read("docs/reference/log.md")] == []


def anchors(page):
    headings = re.findall(r"^#+ +(.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_lead_somewhere(page):
    dead = []
    for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (
                anchor and target.suffix == ".md" and anchor not in anchors(target)
            ):
                dead.append(link)
    assert dead == []


def test_the_site_s_navigation_has_every_page():
    navigation = str(tomllib.loads(read("zensical.toml"))["project"]["nav"])
    pages = [str(page.relative_to(ROOT / "docs")) for page in MANUAL]
    assert sorted(re.findall(r"[\w/-]+\.md", navigation)) == sorted(pages)


def test_every_test_that_holds_a_promise_exists():
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    named = re.findall(r"`(test_\w+)`", read("docs/promises.md"))
    assert named and [name for name in named if f"def {name}(" not in sources] == []
