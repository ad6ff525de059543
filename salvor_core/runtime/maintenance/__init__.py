"""Looking after a store: verifying, deleting, and carrying runs to another."""

from .results import BadExport, Damage, ImportConflict, Moved, Pruned, Verified
from .verbs import Maintenance

__all__ = ["BadExport", "Damage", "ImportConflict", "Maintenance", "Moved", "Pruned", "Verified"]
