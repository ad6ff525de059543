"""An agent on the official filesystem MCP server, whose first edit fails and is corrected.

    python scripts/mcp_filesystem.py PATH/TO/mcp-server-filesystem

The model is a script that acts on what it is shown. The server and the runtime are real.
"""

import sys
import tempfile
from pathlib import Path

from salvor_core import Agent, Json
from salvor_core.testing import ScriptedModel, calls
from salvor_plugins.mcp import mcp_tools


def main(command: str, folder: Path) -> None:
    file = folder / "settings.ini"
    file.write_text("[server]\nport = 8080\n")

    def edit(old: str) -> Json:
        edits = [{"oldText": old, "newText": "port = 9090"}]
        return calls("edit_file", path=str(file), edits=edits)

    def reply(request: Json) -> Json:
        if len(request["messages"]) == 1:
            return edit("port: 8080")  # A guess at the file's syntax.
        [result] = request["messages"][-1]["content"]
        kind = "an error" if result.get("is_error") else "a result"
        print(f"The model is shown {kind}: {result['content']!r}")
        if result.get("is_error"):
            return calls("read_text_file", path=str(file))
        if result["content"].startswith("[server]"):
            return edit(result["content"].splitlines()[1])
        return "The port is now 9090."

    tools = mcp_tools(mcpServers={"files": {"command": command, "args": [str(folder)]}})
    agent = Agent("scripted", tools=tools, client=ScriptedModel(reply))
    run = agent.run_sync("Change the port to 9090.", store=str(folder / "salvor.db"))
    print(f"The run is {run.state}: {run.output}\nThe file is {file.read_text()!r}")
    if (run.state, file.read_text()) != ("completed", "[server]\nport = 9090\n"):
        sys.exit("The edit was not corrected.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch).resolve())
