"""Which of the listed tools are offered, and under what names."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from salvor_core import InvalidValue
from salvor_core.specs import ANSWER_TOOL, FETCH_TOOL
from salvor_core.toolkit import brief

from ..validation import suggest
from .listing import Listing
from .settings import ServerSettings

logger = logging.getLogger("salvor.mcp")

_LONGEST_NAME = 128  # MCP's own limit. Model clients respell a name that their provider refuses.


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
        self.names = {n: _joined(settings.prefix, n) for n in listing.tools if n in wanted}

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
            if not (name.strip() and name.isprintable() and len(name) <= _LONGEST_NAME):
                reason = f"a name has 1 to {_LONGEST_NAME} characters that can be printed"
            elif ours in (ANSWER_TOOL, FETCH_TOOL):
                reason = "Salvor uses that name itself; set a `prefix`"
            elif uses[ours] > 1 and ours != name:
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
    joint = "_" if prefix and not prefix.endswith(("_", "-")) else ""
    return prefix + joint + name
