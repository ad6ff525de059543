"""Which of the listed tools are offered, and under what names."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from salvor_core import InvalidValue
from salvor_core.specs import ANSWER_TOOL
from salvor_core.toolkit import brief

from ..validation import suggest
from .listing import Listing
from .settings import ServerSettings

logger = logging.getLogger("salvor.mcp")

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")  # What every model provider accepts.
_KEEPS_NAME = (
    "tool `%s` of %s keeps its name for the sake of its declared keys, but a model provider may"
    " refuse that name; to use it in an agent, set a `prefix`"
)


class Offer:
    """The tools of one server that its settings choose. `names` maps its names to ours."""

    def __init__(self, settings: ServerSettings, listing: Listing) -> None:
        self.settings, self.listing = settings, listing
        listed = [*listing.tools, *listing.left_out]
        for key, name in settings.named_tools():
            if name not in listed:
                raise InvalidValue(
                    f"`{key}` names `{brief(name)}`, which {settings.target} does not list;"
                    f" {suggest(name, listed)}"
                )
        wanted = {*(listed if settings.only is None else settings.only)} - {*settings.without}
        self._reasons = {name: why for name, why in listing.left_out.items() if name in wanted}
        # Declared keys belong to a name, so respelling it would let a write happen again.
        self._fixed = () if settings.prefix else settings.idempotency_keys
        self.names = {
            name: name if name in self._fixed else _joined(settings.prefix, name)
            for name in listing.tools
            if name in wanted
        }

    def refusal(self, asked: str) -> str | None:
        """Why there is no tool of this name, if the server does list it."""
        for name, reason in self._reasons.items():
            if asked in (name, _joined(self.settings.prefix, name)):
                return f"tool `{brief(name)}` of {self.settings.target} is left out: {reason}"
        return None

    def tell_apart(self, clashing: set[str]) -> None:
        """Put the server's name before those of its tools that another server has too."""
        settings = self.settings
        for name in [name for name, ours in self.names.items() if ours in clashing]:
            if name in settings.idempotency_keys:  # A new name would forget the keys in use.
                raise InvalidValue(
                    f"tool `{brief(name)}` of {settings.target} has a declared key, and another"
                    " server has a tool of that name; give one of the servers a `prefix`"
                )
            self.names[name] = _joined(re.sub(r"(?a)[^\w-]+", "_", settings.label), name)

    def leave_out_unusable(self) -> None:
        uses = Counter(self.names.values())
        for name, ours in list(self.names.items()):
            if not _NAME.fullmatch(ours) and name in self._fixed:
                logger.warning(_KEEPS_NAME, brief(name), self.settings.target)
                continue
            if not _NAME.fullmatch(ours):
                reason = f"models take up to 64 letters, digits, `_` and `-`, not `{brief(ours)}`"
            elif ours == ANSWER_TOOL:
                reason = "Salvor uses that name for structured output; set a `prefix`"
            elif uses[ours] > 1 and not ours.endswith(name):
                reason = f"it would be called `{ours}`, and so is another tool"
            else:
                continue
            self._reasons[name] = reason
            del self.names[name]
        for name in self._reasons:
            if self.settings.only is not None:
                raise InvalidValue(f"`only` asks for it, but {self.refusal(name)}")
            logger.warning("%s", self.refusal(name))


def offers_of(servers: Sequence[ServerSettings], listings: Sequence[Listing]) -> list[Offer]:
    offers = [Offer(*pair) for pair in zip(servers, listings, strict=True)]
    uses = Counter(name for offer in offers for name in set(offer.names.values()))
    clashing = {name for name, count in uses.items() if count > 1}
    for offer in offers:
        if offer.settings.prefix_on_clash:
            offer.tell_apart(clashing)
        offer.leave_out_unusable()
    return offers


def _joined(prefix: str, name: str) -> str:
    """MCP allows `.` in a name, and some servers use `/`. Model providers take neither."""
    joint = "_" if prefix and not prefix.endswith(("_", "-")) else ""
    return prefix + joint + re.sub("[./]", "_", name)
