"""Looking after a store: verifying, deleting, and carrying runs to another."""

from .verbs import Maintenance

__all__ = ["Maintenance"]
