"""Ways to write tools, flows and graphs in Python."""

from .builder import GraphBuilder
from .flows import flow
from .tools import FunctionTool, tool

__all__ = ["FunctionTool", "GraphBuilder", "flow", "tool"]
