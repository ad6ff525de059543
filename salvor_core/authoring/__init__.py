"""Ways to write tools, flows and graphs in Python.

This package is internal. Import public names from `salvor_core`.
"""

from typing import TYPE_CHECKING

from ..specs import lazy_exports
from .flows import flow
from .tools import FunctionTool, tool

if TYPE_CHECKING:
    from .builder import GraphBuilder
    from .media import document, image
else:
    __getattr__ = lazy_exports(__name__, GraphBuilder="builder", document="media", image="media")

__all__ = ["FunctionTool", "GraphBuilder", "document", "flow", "image", "tool"]
