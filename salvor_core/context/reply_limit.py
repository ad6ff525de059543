"""How long a reply may be.

A limit that the caller sets is sent as it is, unless the provider has refused it. Otherwise each
attempt gets the least of `DEFAULT_REPLY_TOKENS`, the model's own limit, what its window leaves, and
what a cost limit leaves. The intent records the figure, so a replay works none of this out.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ..specs import ModelLimits
from ..values import Json

DEFAULT_REPLY_TOKENS = 32_000

_FORMAT_1_DEFAULT = 4096
_UNKNOWN = ModelLimits()
_LEAST = 256  # A shorter reply would only waste what is left.


@dataclass
class ReplyLimit:
    """The limit of one request, through all its attempts."""

    given: int | None
    least: int  # Money may not lower it below this.
    known: ModelLimits | None = None  # What the client says, once it has been asked.
    learnt: ModelLimits = _UNKNOWN  # What refusals have shown, guesses included.
    stated: ModelLimits = _UNKNOWN  # The figures that they gave, which hold for later runs too.
    tokens: int = 0  # That of the latest attempt.
    limited_by: str | None = None  # `window` or `cost`, if that made it lower.

    @classmethod
    def of(cls, request: Mapping[str, Json]) -> "ReplyLimit":
        given = request.get("max_tokens")
        match request.get("settings"):
            case {"thinking": {"budget_tokens": int(thinking)}}:  # The limit must be above it.
                least = thinking + _LEAST
            case _:
                least = _LEAST
        return cls(None if given is None else int(given), least)

    @property
    def window(self) -> int | None:
        return self.learnt.window or (self.known or _UNKNOWN).window or self.stated.window

    @property
    def wanted(self) -> int:
        """The limit if neither the window nor money were short."""
        usual = max(DEFAULT_REPLY_TOKENS, 2 * self.least)
        most = self.given or min(
            usual, (self.known or _UNKNOWN).reply or self.stated.reply or usual
        )
        return min(most, self.learnt.reply or most)

    def fit_window(self, input_tokens: int) -> None:
        self.tokens, self.limited_by = self.wanted, None
        if window := self.learnt.window if self.given else self.window:
            # Both the input and a window that was learnt may be guesses, so there is a margin.
            left = max(window - input_tokens - (window + input_tokens) // 25, self.least)
            if left < self.tokens:
                self.tokens, self.limited_by = left, "window"

    def fit_cost(self, money: float, cost: Callable[[int], float]) -> None:
        """Lower the limit until `cost` of it is no more than `money`, or it is the least."""
        if self.given is None and self.least < self.tokens and cost(self.tokens) > money:
            affordable = bisect_right(range(self.tokens), money, self.least, key=cost) - 1
            self.tokens, self.limited_by = max(affordable, self.least), "cost"

    def replay(self, intent: Mapping[str, Json]) -> None:
        self.tokens = intent.get("max_tokens", self.given or _FORMAT_1_DEFAULT)
        self.limited_by = intent.get("limited_by")

    def need_more(self) -> None:
        """Money cut the reply off, so the next attempt waits until there is twice as much."""
        self.least = 2 * self.tokens

    def succeed(self, earlier: "ReplyLimit") -> None:
        self.known, self.learnt, self.stated = earlier.known, earlier.learnt, earlier.stated

    def forget_guesses(self) -> None:
        self.learnt = _UNKNOWN

    def learn(self, refusal: Mapping[str, Json], input_tokens: int, shortens: bool) -> None:
        """Take note of a refusal. If the provider gave no figure, halve what it refused.

        With `shortens`, the input can be made smaller, so the reply keeps a quarter of the window.
        """
        kind, limit = refusal.get("kind"), refusal.get("limit")
        if kind == "reply_limit":
            limit = limit if limit and limit < self.tokens else None
            self.stated = replace(self.stated, reply=limit or self.stated.reply)
            self.learnt = replace(self.learnt, reply=limit or max(self.tokens // 2, 1))
        elif kind == "too_long":
            window = limit or max(input_tokens, (input_tokens + self.tokens) // 2)
            reply = self.learnt.reply
            if input_tokens + self.tokens <= window:  # So the guess at the input is too low.
                reply = max(self.tokens // 2, window // 4 if shortens else self.least)
            self.stated = replace(self.stated, window=limit or self.stated.window)
            self.learnt = ModelLimits(window, reply)

    def could_help(self, refusal: Mapping[str, Json], input_tokens: int, shortens: bool) -> bool:
        """Whether a lower limit that is still of use may get past this refusal."""
        if (kind := refusal.get("kind")) not in ("reply_limit", "too_long"):
            return False
        after = replace(self)
        after.learn(refusal, input_tokens, shortens)
        after.fit_window(input_tokens)
        useful = (after.window or 0) // 4 if kind == "too_long" and shortens else 0
        return max(useful, self.least) <= after.tokens < self.tokens
