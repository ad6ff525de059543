"""Running the real `salvor` command in a folder of its own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

BIN = Path(sys.executable).parent
EXAMPLES = Path(__file__).parents[1] / "examples"


class Salvor:
    def __init__(self, folder, bin=BIN):
        self.folder, self.bin = folder, bin
        foreign = ("SALVOR_", "REFUND_", "ANTHROPIC_", "NO_COLOR", "PYTHONPATH")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
        self.env |= {"PATH": f"{bin}{os.pathsep}{os.environ['PATH']}", "LOGNAME": "operator"}
        self.env["PYTHONDONTWRITEBYTECODE"] = "1"
        self.processes = []

    def __call__(self, *arguments, code=0, stdin=""):
        return self._finish(self.launch(*arguments), code, stdin)

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code).stdout)

    def refusal(self, *arguments, code=1):
        """The one line with which a command is refused, having written nothing."""
        before = sorted(self.folder.iterdir())
        result = self(*arguments, code=code)
        assert result.stdout == ""
        assert result.stderr.startswith("salvor: ") and result.stderr.count("\n") == 1
        assert sorted(self.folder.iterdir()) == before
        return result.stderr

    def paste(self, line, code=0):
        return self._finish(self._start(["bash", "-c", line]), code, "")

    def launch(self, *arguments, **streams):
        return self._start([self.bin / "salvor", *map(str, arguments)], **streams)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return name

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def await_file(self, name, process):
        while not self.lines(name):
            assert process.poll() is None, process.communicate()
            time.sleep(0.01)

    def close(self):
        for process in self.processes:
            with process:
                process.kill()

    def _start(self, command, **streams):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        self.processes.append(
            subprocess.Popen(command, cwd=self.folder, env=self.env, encoding="utf-8", **streams)
        )
        return self.processes[-1]

    def _finish(self, process, code, stdin):
        stdout, stderr = process.communicate(stdin)
        assert process.returncode == code, stdout + stderr
        return subprocess.CompletedProcess(process.args, code, stdout, stderr)


def printed_commands(text):
    return [line.strip() for line in text.splitlines() if line.lstrip().startswith("salvor ")]
