"""Run the Python blocks of a Markdown page in order, as one script that may use `await`."""

import ast
import asyncio
import inspect
import re
import sys
import textwrap
import types
from pathlib import Path


def python_blocks(text):
    """Each block, after enough blank lines for a traceback to give its place in the page."""
    for match in re.finditer(r"^( *)```python *\n(.*?)^\1```", text, re.M | re.S):
        yield "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])


def run_page(page):
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv, sys.path[0] = [page], ""
    with asyncio.Runner() as runner:
        for block in python_blocks(Path(page).read_text(encoding="utf-8")):
            code = compile(block, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(result := eval(code, vars(script))):
                runner.run(result)


if __name__ == "__main__":
    run_page(sys.argv[1])
