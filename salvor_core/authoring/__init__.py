"""Ways to write tools, flows and graphs in Python.

This package is internal. Import public names from `salvor_core`.
"""

from .builder import GraphBuilder
from .flows import flow
from .media import document, image
from .tools import FunctionTool, tool

__all__ = ["FunctionTool", "GraphBuilder", "document", "flow", "image", "tool"]
