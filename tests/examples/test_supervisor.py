import signal

# Notes each question to the model, and dies in the first one after the notice went out.
WATCHED = """
import os, runpy, signal, sys
from salvor_core import hash_value
from salvor_core.testing import ScriptedModel

async def complete(self, request, on_text, whole=ScriptedModel.complete):
    if "die" in sys.argv and os.path.exists("notices.txt"):
        os.kill(os.getpid(), signal.SIGKILL)
    with open("asked.txt", "a") as asked:
        print(hash_value(request), file=asked)
    return await whole(self, request, on_text)

ScriptedModel.complete = complete
runpy.run_module("supervisor", run_name="__main__")
"""


def test_a_supervisor_killed_after_the_post_neither_asks_nor_posts_again(python, tmp_path):
    first = python("-c", WATCHED, "die")
    assert "expired certificate" in first.communicate("y\n")[0]
    assert first.returncode == -signal.SIGKILL
    printed = python("-c", WATCHED).communicate()[0]
    assert printed.endswith("completed\nThe notice: posted\n") and "Approve?" not in printed
    [notice] = (tmp_path / "notices.txt").read_text().splitlines()
    asked = (tmp_path / "asked.txt").read_text().splitlines()
    assert "expired certificate" in notice and len(asked) == len(set(asked)) == 7


def test_nothing_is_posted_without_approval(python, tmp_path):
    assert "completed" in python("-m", "supervisor").communicate("n\n")[0]
    assert not (tmp_path / "notices.txt").exists()
