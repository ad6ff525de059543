"""Looking after a store: verifying, deleting, and carrying runs to another."""

from .archive import BadExport
from .deleting import Pruned
from .exporting import Moved
from .importing import ImportConflict
from .verbs import Maintenance
from .verifying import Damage, Verified

__all__ = ["BadExport", "Damage", "ImportConflict", "Maintenance", "Moved", "Pruned", "Verified"]
