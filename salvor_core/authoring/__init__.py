"""Ways to write tools, flows and graphs in Python."""

from .tools import FunctionTool, tool

__all__ = [
    "FunctionTool",
    "tool",
]
