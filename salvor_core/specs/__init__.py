"""What plugins provide and the hooks they provide it through.

The names in `__all__` are public. Those imported as `name as name` are for the core's own layers.
"""

from typing import TYPE_CHECKING

from .agent import ANSWER_TOOL, FETCH_TOOL, Agent
from .budgets import Budgets, Prices, Pricing
from .clock import Clock
from .dispatch import DEFAULT_QUEUE, QUEUE_LABEL, Dispatcher, WorkLoop
from .hooks import HOOK_SPECS as HOOK_SPECS
from .hooks import AgentResolver, Config, LogStore, ToolResolver, hookimpl
from .intercepting import Interceptor, LiveCall
from .lazy import lazy_exports
from .model import (
    AttemptRestarted,
    ConfigError,
    ModelChoice,
    ModelClient,
    ModelError,
    ModelErrorKind,
    ModelLimits,
    OnText,
    Surcharge,
    SurchargeKind,
    TextDelta,
)
from .observing import Committed, Observer, Tenure
from .store import (
    ClaimChange,
    ClaimTaken,
    Commit,
    Fenced,
    Listing,
    MailWaiting,
    Refusal,
    RunExists,
    RunQuery,
    RunRow,
    Store,
    StoreError,
    StoreUnavailable,
    refusal_for,
)
from .text_buffer import TextBuffer, TextKey, TextPiece
from .tool import (
    EFFECTS,
    NOT_PERFORMED,
    Attempt,
    Effect,
    Tool,
    ToolCall,
    ToolError,
    Unconfirmed,
    UnusableOutput,
    check_key_path,
    key_at_path,
)
from .tool import structured_part as structured_part

if TYPE_CHECKING:
    from .tables import Tables
    from .text_folder import TextFolder
else:
    __getattr__ = lazy_exports(__name__, Tables="tables", TextFolder="text_folder")

__all__ = [
    "ANSWER_TOOL",
    "DEFAULT_QUEUE",
    "EFFECTS",
    "FETCH_TOOL",
    "NOT_PERFORMED",
    "QUEUE_LABEL",
    "Agent",
    "AgentResolver",
    "Attempt",
    "AttemptRestarted",
    "Budgets",
    "ClaimChange",
    "ClaimTaken",
    "Clock",
    "Commit",
    "Committed",
    "Config",
    "ConfigError",
    "Dispatcher",
    "Effect",
    "Fenced",
    "Interceptor",
    "Listing",
    "LiveCall",
    "LogStore",
    "MailWaiting",
    "ModelChoice",
    "ModelClient",
    "ModelError",
    "ModelErrorKind",
    "ModelLimits",
    "Observer",
    "OnText",
    "Prices",
    "Pricing",
    "Refusal",
    "RunExists",
    "RunQuery",
    "RunRow",
    "Store",
    "StoreError",
    "StoreUnavailable",
    "Surcharge",
    "SurchargeKind",
    "Tables",
    "Tenure",
    "TextBuffer",
    "TextDelta",
    "TextFolder",
    "TextKey",
    "TextPiece",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolResolver",
    "Unconfirmed",
    "UnusableOutput",
    "WorkLoop",
    "check_key_path",
    "hookimpl",
    "key_at_path",
    "lazy_exports",
    "refusal_for",
]
