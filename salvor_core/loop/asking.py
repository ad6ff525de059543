"""Getting a reply that the loop can use, whatever the provider says first.

| What comes back | What happens |
|---|---|
| No room in the window | The history is shortened, and the request goes again. |
| An outage, or a retired model | The fallback is asked, for the rest of this answer. |
| Any other failure, or a reply that is cut off | The run parks. |

A `resume` after a refusal takes up today's `ModelChoice`, or else leaves a refused attachment out.
Each of these decisions is an event, so a replay follows the log and never today's code.
"""

import math
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from ..context import (
    DEFAULT_REPLY_TOKENS,
    CallFailed,
    ModelFailed,
    ModelRequest,
    Reply,
    RunCtx,
    find_limits,
    outage_pause,
)
from ..log import Failure, kinds, present
from ..specs import Agent, ModelChoice, Pricing
from ..values import Json, as_text
from . import shortening
from .failures import AgentStopped
from .fetching import FETCH_OFFER
from .history import History
from .summaries import Summariser

FINISHED = (None, "end_turn", "stop_sequence", "tool_use")

_USABLE = (*FINISHED, "pause_turn", "compaction", "schema_enforcement_failed")
_WINDOW_FULL = "model_context_window_exceeded"
_CUT_OFF = ("max_tokens", _WINDOW_FULL)
_OUTAGE_HINT = 'To go on with another model, give it to the agent and resume with {"take_up": true}'
_HINTS = {
    "too_long": (
        "It cannot be shortened enough. Give the agent a larger model and resume, or abandon"
        " the run"
    ),
    "attachment": "Resume to go on without the attachment",
    "retired": "Give the agent another model, and resume",
}


class Asker:
    """Asks one agent's model, for one answer."""

    def __init__(
        self, agent: Agent[Any], history: History, system: str | None, offers: list[Json]
    ) -> None:
        self.who = f"agent `{agent.name or agent.model}`"
        self._agent, self._history, self._system, self._offers = agent, history, system, offers
        self._own = agent.choice
        self._fallback: ModelChoice | None = None  # While it is in use.
        self._frame: tuple[ModelChoice, bool, Mapping[str, Json]] | None = None
        self._ceiling = math.inf  # The least size of a request that was too long.
        self._rounds = 0  # Times that it has parked since the last reply.

    async def reply(self, ctx: RunCtx) -> Reply:
        history = self._history
        if history.refused_attachment:  # In a run that was given up, which this one follows.
            await self._leave_out(ctx)
        await self._shorten(ctx, refused=False)
        return await self._persist(ctx, self._request, partial(self._shorten, ctx, refused=True))

    async def park(self, ctx: RunCtx, error: CallFailed) -> None:
        """Raise the error, unless the run has parked on it. Then return once it is resumed."""
        self._fallback = None
        if (answer := await ctx.retried(error)) is None:
            raise error
        self._rounds += 1
        given = answer.payload["input"] if answer.kind == "Resumed" else None
        given = given if isinstance(given, dict) else {}
        # An outage says nothing against the request, so the run changes only if it is told to.
        if answer.kind != "Resumed" or (_detail(error, "retryable") and not given.get("take_up")):
            return
        change = await ctx.decide(kinds.ModelChanged, partial(self._take_up, ctx, error, given))
        if change is not None:
            self._own, self._ceiling = _chosen(change, self._own), math.inf
            self._history.refused_attachment = False
            self._request().reply_limit.forget_guesses()
        if self._history.refused_attachment or given.get("attachments") is False:
            await self._leave_out(ctx)

    def to_json(self) -> Json:
        """Its state between two replies."""
        agent, own = self._agent, self._own
        return {
            "own": None if own == agent.choice else _change("resume", own),
            "fallback": self._fallback and _change("fallback", self._fallback),
            "ceiling": None if self._ceiling == math.inf else self._ceiling,
            "request": self._request().measures(),
        }

    def restore(self, saved: Json) -> None:
        """Its history must have been restored first."""
        if saved["own"] is not None:
            self._own = _chosen(saved["own"], self._own)
        if saved["fallback"] is not None:
            self._fallback = _chosen(saved["fallback"], self._agent.fallback_choice or self._own)
        self._ceiling = saved["ceiling"] or math.inf
        self._request().restore(saved["request"])

    @property
    def _choice(self) -> ModelChoice:
        return self._fallback or self._own

    def _request(self) -> ModelRequest:
        choice, fetches = self._choice, bool(self._history.room)
        if self._frame is None or self._frame[0] is not choice or self._frame[1] != fetches:
            tools = [*self._offers, FETCH_OFFER] if fetches else self._offers
            frame = _frame(choice) | present(system=self._system, tools=tools or None)
            self._frame = choice, fetches, frame
        return self._history.request(self._frame[2])

    async def _persist(
        self,
        ctx: RunCtx,
        build: Callable[[], ModelRequest],
        make_room: Callable[[], Awaitable[bool]],
        purpose: str | None = None,
    ) -> Reply:
        error: CallFailed
        outage: CallFailed | None = None
        while True:
            choice, request = self._choice, build()
            try:
                reply = await ctx.model_call(
                    choice.client,
                    request,
                    pricing=choice.pricing,
                    record_prompt=self._agent.record_prompts,
                    purpose=purpose,
                )
            except ModelFailed as failed:
                error, full = failed, _detail(failed, "kind") == "too_long"
            else:
                if purpose or reply.stop_reason in _USABLE:
                    self._rounds = 0
                    return reply
                error = stopped = self._stopped(ctx, reply, request)
                limited = request.reply_limit.limited_by == "window"
                full = not stopped.final and (limited or reply.stop_reason == _WINDOW_FULL)
            if full and await make_room():
                continue
            if _is_unavailable(error) and await self._fall_back(ctx):
                outage = error
                continue
            self._history.refused_attachment = _detail(error, "kind") == "attachment"
            await self.park(ctx, self._explained(ctx, error, outage))
            outage = None

    def _stopped(self, ctx: RunCtx, reply: Reply, request: ModelRequest) -> AgentStopped:
        stop, limit = f"(stop reason {as_text(reply.stop_reason)})", request.reply_limit.tokens
        if reply.stop_reason == "max_tokens":
            message = (
                f"the reply of {self.who} was cut off at max_response_tokens, which is {limit}"
            )
            message += f" {stop}"
        else:
            details = reply.response.get("stop_details") or reply.text
            message = f"{self.who} stopped without an answer {stop}"
            message += f": {as_text(details)}" if details else ""
        if reply.stop_reason not in _CUT_OFF or ctx.before_upgrade:
            return AgentStopped(Failure("stopped", message), reply.event)
        if reply.stop_reason == _WINDOW_FULL:
            message = (
                f"the reply of {self.who} was cut off by its model's window. {_HINTS['too_long']}"
            )
        else:
            message += (
                f'. Resume with a higher limit, such as {{"max_response_tokens": {2 * limit}}}'
            )
        error = AgentStopped(Failure("cut_off", message), reply.event)
        error.retry_schema = {
            "type": ["object", "null"],
            "properties": {"max_response_tokens": {"type": "integer", "minimum": limit + 1}},
            "additionalProperties": False,
        }
        return error

    def _explained(self, ctx: RunCtx, error: CallFailed, outage: CallFailed | None) -> CallFailed:
        """The failure to park on, with the way on. A worker comes back if either model may."""
        if not isinstance(error, ModelFailed):
            return error
        message = error.failure.message
        if outage is not None:
            message = f"{outage.failure.message}. Then, as its fallback, {message}"
        if hint := _HINTS.get(_detail(error, "kind")):
            message += f". {hint}"
        elif _detail(error, "retryable") and self._rounds and not ctx.before_upgrade:
            message += f". {_OUTAGE_HINT}"
        passing = any(each and _detail(each, "retryable") for each in (error, outage))
        retry_in = outage_pause(self._rounds) if passing else None
        failure = Failure("model", message, error.failure.attempts)
        return ModelFailed(failure, error.event, retry_in=retry_in)

    async def _fall_back(self, ctx: RunCtx) -> bool:
        fallback, own = self._agent.fallback_choice, self._own
        if fallback is None or self._fallback is not None:
            return False

        async def find() -> dict[str, Json]:
            # Settings are one provider's own, so no other is sent them.
            same = ctx.client_for(fallback) is ctx.client_for(own)
            shared = same and isinstance(self._agent.fallback, str)
            return _change(
                "fallback", fallback._replace(settings=own.settings) if shared else fallback
            )

        if (change := await ctx.decide(kinds.ModelChanged, find)) is not None:
            self._fallback = _chosen(change, fallback)
        return change is not None

    async def _take_up(
        self, ctx: RunCtx, error: CallFailed, answer: Mapping[str, Json]
    ) -> dict[str, Json] | None:
        agent, own = self._agent, self._own
        today = (agent.today or own)._replace(client=own.client)
        limit = today.max_response_tokens
        if limit == agent.max_response_tokens:
            limit = own.max_response_tokens  # Which a person may have raised.
        if error.failure.kind == "cut_off":
            sent = error.retry_schema["properties"]["max_response_tokens"]["minimum"] - 1
            if today.max_response_tokens is None and sent >= DEFAULT_REPLY_TOKENS:
                limit = 2 * sent  # Nobody chose the limit that was too low.
            limit = int(answer.get("max_response_tokens", 0)) or limit
        if (chosen := today._replace(max_response_tokens=limit)) == own:
            return None
        ctx.client_for(chosen)  # One that could not be called must not be recorded.
        return _change("resume", chosen)

    async def _leave_out(self, ctx: RunCtx) -> None:
        async def find() -> dict[str, Json] | None:
            places = shortening.refused_attachments(self._history)
            return {"places": places} if places else None

        if (found := await ctx.decide(kinds.AttachmentsLeftOut, find)) is not None:
            shortening.leave_out(self._history, found["places"])
        self._history.refused_attachment = False

    async def _shorten(self, ctx: RunCtx, refused: bool) -> bool:
        """Shorten the view if it needs that. An agent's own function has the first try."""
        history, policy = self._history, self._agent.history
        if policy is None:
            return False
        if refused:
            self._ceiling = min(self._request().size, 0.8 * self._ceiling)
        plan = await ctx.decide(kinds.HistoryShortened, partial(self._plan, ctx, refused, True))
        if plan is None:
            return False
        if "kept" in plan:
            before = self._request().size
            shortening.clear(history, plan)
            plan = await ctx.decide(
                kinds.HistoryShortened,
                partial(self._plan, ctx, refused and self._request().size >= before, False),
            )
        if plan is not None:
            shortening.clear(history, plan)
            if count := plan.get("summarised"):
                summary = await self._summarise(ctx, count, plan["portion"])
                shortening.replace_with_summary(history, count, summary)
        return True

    async def _plan(self, ctx: RunCtx, refused: bool, own: bool) -> dict[str, Json] | None:
        history, request, policy = self._history, self._request(), self._agent.history
        if request.reply_limit.known is None:
            await find_limits(ctx.client_for(self._choice), request)
        most = policy if isinstance(policy, int) else math.inf
        if (sizes := shortening.room_in(history, request, self._ceiling, most, refused)) is None:
            return None
        if own and callable(policy) and len(history.view) > 1:
            return await shortening.own_plan(history, sizes[0], policy)
        return shortening.plan(history, *sizes, refused)

    async def _summarise(self, ctx: RunCtx, count: int, portion: int) -> str:
        summariser = Summariser(self._history, count, portion)

        def build() -> ModelRequest:
            request = summariser.request(_frame(self._choice))
            request.reply_limit.succeed(self._request().reply_limit)
            return request

        async def make_room() -> bool:
            return summariser.take_less()

        while not summariser.done:
            reply = await self._persist(ctx, build, make_room, "summary")
            summariser.take(reply.text if reply.stop_reason in (*FINISHED, *_CUT_OFF) else "")
        return summariser.summary


def _detail(error: CallFailed, name: str) -> Json:
    """A field of the event that a model call failed with."""
    event = error.event
    return event.payload.get(name) if event and event.kind == "ModelCallFailed" else None


def _is_unavailable(error: CallFailed) -> bool:
    kind = _detail(error, "kind")
    return bool(kind == "retired" or (kind is None and _detail(error, "retryable")))


def _frame(choice: ModelChoice) -> dict[str, Json]:
    return present(
        model=choice.model, max_tokens=choice.max_response_tokens, settings=choice.settings or None
    )


def _change(reason: str, choice: ModelChoice) -> dict[str, Json]:
    return present(
        reason=reason,
        model=choice.model,
        pricing=choice.pricing and choice.pricing.to_dict(),
        settings=choice.settings or None,
        max_response_tokens=choice.max_response_tokens,
    )


def _chosen(change: Mapping[str, Json], served_like: ModelChoice) -> ModelChoice:
    pricing = Pricing(**change["pricing"]) if "pricing" in change else None
    settings, limit = change.get("settings", {}), change.get("max_response_tokens")
    return ModelChoice(change["model"], served_like.client, pricing, settings, limit)
