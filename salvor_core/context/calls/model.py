"""A recorded model call. Each attempt has its own intent, and reserves its own share of a budget.

The provider may bill an attempt in full though its reply never arrives. So each intent records its
worst case where a price is known, and that is the charge for an attempt that is cut off.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

from ...log import AnyEvent, Event, Failure, charge_for, kinds, present, worst_case_of
from ...specs import (
    AttemptRestarted,
    ConfigError,
    LiveCall,
    ModelClient,
    ModelError,
    ModelLimits,
    OnText,
    Prices,
    TextDelta,
)
from ...values import InvalidValue, Json, SalvorError, clone, describe_exception, to_json
from ..budgets import await_budget
from ..errors import ModelFailed
from ..meters import WorstCase
from ..request import ModelRequest
from ..results import Reply, text_in
from ..scheduling.lane import Lane
from ..scheduling.place import rest
from ..scheduling.scheduler import CallKind
from ..waits import await_retry
from .attempts import backoff
from .interceptors import intercept_model
from .prices import prices_with

ModelIntent: TypeAlias = Event[kinds.ModelCallRequested]
ModelOutcome: TypeAlias = (
    Event[kinds.ModelCallCompleted, Literal["ModelCallCompleted"]]
    | Event[kinds.ModelCallFailed, Literal["ModelCallFailed"]]
)

_TOKEN_COUNTS = (
    *("input_tokens", "output_tokens"),
    *("cache_creation_input_tokens", "cache_read_input_tokens"),
)
_LONGEST_PAUSE = 120.0  # A provider that asks for more than this parks the run instead.
_OUTAGE_ROUNDS = 20  # Times that a worker comes back to an outage before leaving it to a person.
_MOST_CUT_OFF = 5  # Attempts in a row. A call that kills its driver must not be paid for forever.

logger = logging.getLogger("salvor")


@dataclass
class ModelCall:
    """One `ctx.model_call`, through all its attempts and the retries after it has parked."""

    lane: Lane
    request: ModelRequest
    own_client: ModelClient | None
    pricing: Prices | None
    on_text: OnText | None
    record_prompt: bool
    own_wording: bool = False  # Whether Salvor wrote the request, so that a release may change it.
    purpose: str | None = None
    failures: int = 0
    cut_off: int = 0
    worst: WorstCase | None = None

    async def run(self) -> Reply:
        lane, rounds = self.lane, 0
        while True:
            outcome = await self._attempt()
            if "retrying" in outcome.payload:
                continue
            if outcome.kind == "ModelCallFailed" and "text" in outcome.payload:
                self.request.stopped_text = outcome.payload["text"]
                await lane.peek_recorded()  # The run was stopped here, so its log has no more.
            # The agent loop takes its own retries, since it may change the request first.
            if not self.own_wording and await await_retry(lane, outcome):
                rounds, self.failures, self.cut_off = rounds + 1, 0, 0
                continue
            await lane.commit_result()
            if outcome.kind == "ModelCallCompleted":
                return Reply(clone(outcome.payload["response"]), outcome)
            error = outcome.payload.get("error")
            message = f"the call to model `{self.request.model}` failed: {error}"
            retry_in = outage_pause(rounds) if "retryable" in outcome.payload else None
            raise ModelFailed(Failure("model", message, self.failures), outcome, retry_in=retry_in)

    async def _attempt(self) -> ModelOutcome:
        lane, pause, reply_limit = self.lane, 0.0, self.request.reply_limit
        if recorded := await await_budget(lane, self._worst_case):
            fields: Json = recorded.payload if recorded.kind == "ModelCallRequested" else {}
            reply_limit.replay(fields)
            stands = self.own_wording and lane.before_upgrade
            limit = fields.get("max_tokens", reply_limit.given)  # Format 1 hashed no default.
            compared = {} if stands else {"request_hash": self.request.hash_with(limit)}
            intent = lane.take(kinds.ModelCallRequested, compared)
            self._reserve(intent, intent.payload.get("reserved_usd", 0.0), 0)
            if observer := lane.services.replay_observer:
                observer.request(intent, self.request)
            if not lane.next_if(kinds.ModelCallCompleted):
                following = await lane.peek_recorded()
                if following is not None and following.kind == "RunFailed":
                    raise lane.halt()  # So Salvor (Rust) ends a run whose call failed.
            outcome = await lane.recorded_outcome(intent) or self._give_up_on(intent)
        else:
            client, worst = self._client(), self.worst
            assert worst is not None
            intent = lane.emit(kinds.ModelCallRequested, self._intent(worst))
            self._reserve(intent, *worst)
            outcome, pause = await self._send(client, intent)
        assert outcome.kind == "ModelCallCompleted" or outcome.kind == "ModelCallFailed"
        response: Json = outcome.payload.get("response", {})
        usage = response.get("usage", {})
        tokens = sum(usage.get(name) or 0 for name in _TOKEN_COUNTS)
        cost = outcome.payload.get("cost_usd", 0.0)
        for meter in lane.scope.meters:
            meter.charge(intent, outcome, tokens, cost)
            meter.add_time(intent, outcome)
        if usage.get("input_tokens"):
            self.request.measured(tokens - usage["output_tokens"], usage["output_tokens"])
        if outcome.kind == "ModelCallFailed":
            reply_limit.learn(outcome.payload, self.request.tokens, self._shortens)
            self.failures += "redone" not in outcome.payload
            self.cut_off += "redone" in outcome.payload
        elif "retrying" in outcome.payload:
            reply_limit.need_more()
        if pause:
            with lane.in_call(CallKind.OTHER):
                lane.yield_turn()
                await lane.commit_result()
                await lane.commit()
                await rest(lane.journal.run_id, lane.services.clock.sleep(pause))
        return outcome

    @property
    def _shortens(self) -> bool:
        """Whether the caller could answer a full window with a shorter request."""
        return self.own_wording and (len(self.request.messages) > 1 or self.purpose is not None)

    def _reserve(self, intent: ModelIntent, cost_usd: float, tokens: int) -> None:
        for meter in self.lane.scope.meters:
            meter.reserve(intent, WorstCase(cost_usd, tokens))

    def _give_up_on(self, intent: ModelIntent) -> AnyEvent:
        """Close an attempt that an earlier drive left open."""
        lane, worst = self.lane, worst_case_of(intent)
        lane.services.on_text(AttemptRestarted(intent.run_id, intent.seq, lane.name))
        fields = {"error": "it was cut off", "retrying": True}
        if self.cut_off + 1 >= _MOST_CUT_OFF:
            fields = {"error": f"it was cut off {self.cut_off + 1} times in a row"}
        cost = charge_for(self._most_it_costs() if worst is None else worst)
        return lane.close_call(intent, kinds.ModelCallFailed, {**fields, **cost, "redone": True})

    async def _send(self, client: ModelClient, intent: ModelIntent) -> tuple[AnyEvent, float]:
        lane, services, request = self.lane, self.lane.services, self.request
        await lane.confirm_ownership(CallKind.MODEL)
        try:
            if services.before_model_call is not None:
                await services.before_model_call(lane.run_id)
            body = request.body()
            complete, show = partial(client.complete, body), self._relay(intent)
            if services.interceptors:
                call = LiveCall("model", body["model"], body, lane.run_id, intent.seq, lane.labels)
                response = _checked(await intercept_model(lane, call, complete, show))
            else:
                response = _checked(await complete(show))
            prices = self._prices(limit=False)
            cost = present(cost_usd=prices and prices.cost(response["usage"]))
        except Exception as raised:
            error = raised if isinstance(raised, ModelError) else ModelError("")
            pause = error.retry_after or backoff(self.failures + 1, 0.5, 8.0)
            again = error.retryable and self.failures < client.max_retries
            again = again and pause <= _LONGEST_PAUSE
            refusal = {"kind": error.kind, "limit": error.limit}
            if request.reply_limit.could_help(refusal, request.tokens, self._shortens):
                again, pause = True, 0.0
            fields = present(
                error=to_json(str(error) or describe_exception(raised)),
                retryable=error.retryable or None,
                retrying=again or None,
                **refusal,
            ) | (charge_for(worst_case_of(intent)) if error.billed else {})
            services.on_text(AttemptRestarted(intent.run_id, intent.seq, lane.name))
            return lane.close_call(intent, kinds.ModelCallFailed, fields), pause * again
        finally:
            written = lane.journal.end_text(intent)
        usage = {name: response["usage"][name] for name in _TOKEN_COUNTS[:2]}
        if cached := sum(response["usage"].get(name) or 0 for name in _TOKEN_COUNTS[2:]):
            usage["cache_tokens"] = cached
        fields = {"response": response, "usage": usage, **cost}
        if written and not text_in(response).startswith(written):
            fields["rewritten"] = True  # A reader that resumes by offset could not tell.
        if request.reply_limit.limited_by == "cost" and response.get("stop_reason") == "max_tokens":
            fields["retrying"] = True
            services.on_text(AttemptRestarted(intent.run_id, intent.seq, lane.name))
        return lane.close_call(intent, kinds.ModelCallCompleted, fields), 0.0

    def _relay(self, intent: ModelIntent) -> OnText:
        offset, written = 0, self.lane.journal.begin_text(intent)

        def relay(text: str) -> None:
            nonlocal offset
            delta = TextDelta(intent.run_id, intent.seq, intent.lane, text, offset=offset)
            offset += len(text)
            written.append(text)
            self.lane.services.on_text(delta)
            try:
                if self.on_text is not None:
                    self.on_text(text)
            except Exception:  # A display that fails must not cost a reply that is paid for.
                logger.exception("An on_text callback failed")

        return relay

    def _intent(self, worst: WorstCase) -> dict[str, Json]:
        reserved = worst.cost_usd or None
        return present(
            request_hash=self.request.hash_with(self.request.reply_limit.tokens),
            request_body=self.request.body() if self.record_prompt else None,
            model=self.request.model,
            reserved_usd=reserved,
            worst_case_usd=None if reserved else self._most_it_costs(),
            max_tokens=self.request.reply_limit.tokens,
            limited_by=self.request.reply_limit.limited_by,
            purpose=self.purpose,
        )

    def _most_it_costs(self) -> float | None:
        """The worst case without a cost limit, where a price that is missing stops nothing."""
        try:
            if (prices := self._prices(limit=False)) is None:
                return None
            return prices.worst_case(self.request.token_bound, self.request.reply_limit.tokens)
        except Exception:
            return None

    async def _worst_case(self) -> WorstCase:
        """Choose the reply limit of the next attempt, and say what that could spend.

        Other lanes' reservations do not lower the limit. The lane waits for those instead.
        """
        request, reply_limit, cost = self.request, self.request.reply_limit, 0.0
        if reply_limit.known is None:
            await find_limits(self._client(), request)
        reply_limit.fit_window(request.tokens)
        if money := [m.money_left for m in self.lane.scope.meters if "cost_usd" in m.limits]:
            try:
                prices = self._prices(limit=True)
            except ConfigError as error:
                raise self.lane.halt(error) from None
            assert prices is not None
            cost_of = partial(prices.worst_case, request.token_bound)
            reply_limit.fit_cost(min(money), cost_of)
            cost = cost_of(reply_limit.tokens)
        self.worst = WorstCase(cost, request.token_bound + reply_limit.tokens)
        return self.worst

    def _prices(self, limit: bool) -> Prices | None:
        model, settings = self.request.model, self.request.settings
        prices = self.pricing or self.lane.services.prices_for(model)
        surcharges = self._client().surcharges(settings) if settings else ()
        return prices_with(surcharges, model, prices, self.pricing is not None, limit)

    def _client(self) -> ModelClient:
        try:
            return self.lane.services.client_for(self.request.model, self.own_client)
        except SalvorError as error:  # It depends on this process, so a flow must not catch it.
            raise self.lane.halt(error) from None


async def find_limits(client: ModelClient, request: ModelRequest) -> None:
    """Ask the client how large its model is. A refusal teaches the same, so this may fail."""
    request.reply_limit.known = ModelLimits()
    with suppress(Exception):
        request.reply_limit.known = await client.limits(request.model)


def outage_pause(rounds: int) -> float | None:
    """Seconds until a worker comes back to an outage, after this many returns. None for never."""
    return backoff(rounds + 1, 30.0, 900.0) if rounds < _OUTAGE_ROUNDS else None


def _checked(response: Json) -> dict[str, Json]:
    match response := to_json(response):
        case {"content": list(blocks), "usage": dict(usage)} if all(
            isinstance(block, dict) for block in blocks
        ):
            counts = {name: usage.get(name) or 0 for name in _TOKEN_COUNTS}
            if all(type(count) is int and count >= 0 for count in counts.values()):
                usage.update({name: counts[name] for name in _TOKEN_COUNTS[:2]})
                return dict(response)
    raise InvalidValue("a model's response needs a list of `content` blocks, and `usage`")
