"""Follow a Markdown page from top to bottom, as a reader would.

A block with a `title="NAME"` is saved as that file. Other `python` blocks run as one script, which
may use `await`. In a `console` block each `$ ` line runs in bash and must print what the page
shows, where `...` stands for any text and a timestamp for any other. Other blocks are not run.
"""

import ast
import asyncio
import doctest
import inspect
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import types
from pathlib import Path
from typing import NamedTuple

FENCE = re.compile(r'^( *)```(\w*)(?: title="(.*?)")? *\n(.*?)^\1```', re.M | re.S)
TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\dZ")


class Block(NamedTuple):
    language: str
    file: str | None
    text: str
    line: int


def blocks(page_text):
    for match in FENCE.finditer(page_text):
        line = page_text.count("\n", 0, match.start(4)) + 1
        yield Block(match[2], match[3], textwrap.dedent(match[4]), line)


def run_command(command):
    """Run one line in bash, and take on the folder and variables that it leaves, as `cd` needs."""
    with tempfile.NamedTemporaryFile() as variables:
        script = f"trap 'env -0 > {variables.name}' EXIT\n{command}"
        result = subprocess.run(
            ["bash", "-c", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        pairs = os.fsdecode(variables.read()).split("\0")[:-1]
    os.environ.update(pair.split("=", 1) for pair in pairs)
    os.chdir(os.environ["PWD"])
    # Only an interactive shell reports a kill in one word.
    return result.returncode, re.sub(r"^bash: .* Killed .*", "Killed", result.stdout, flags=re.M)


def run_session(block, page):
    for step in re.split(r"^\$ ", block.text, flags=re.M)[1:]:
        command, _, shown = step.partition("\n")
        status, printed = run_command(command)
        same = doctest.OutputChecker().check_output(
            TIMESTAMP.sub("TIME", shown).strip(),
            TIMESTAMP.sub("TIME", printed).strip(),
            doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE,
        )
        if not same or status != (137 if shown == "Killed\n" else 0):
            sys.exit(f'"{page}", line {block.line}: `{command}` exited {status} with:\n{printed}')


def run_page(page):
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv, sys.path[0] = [page], ""
    with asyncio.Runner() as runner:
        for block in blocks(Path(page).read_text(encoding="utf-8")):
            if block.file:
                Path(block.file).write_text(block.text, encoding="utf-8")
            elif block.language == "console":
                run_session(block, page)
            elif block.language == "python":
                source = (
                    "\n" * (block.line - 1) + block.text
                )  # So a traceback gives the page's line.
                code = compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if inspect.iscoroutine(result := eval(code, vars(script))):
                    runner.run(result)


if __name__ == "__main__":
    run_page(sys.argv[1])
