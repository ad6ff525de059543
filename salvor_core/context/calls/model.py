"""A recorded model call. Each attempt has its own intent, and reserves its own share of a budget.

The provider may bill an attempt in full though its reply never arrives. So each intent records its
worst case where a price is known, and that is the charge for an attempt that is cut off.
"""

import logging
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from ...log import AnyEvent, Event, Failure, kinds, present, worst_case_of
from ...specs import (
    AttemptRestarted,
    ConfigError,
    LiveCall,
    ModelClient,
    ModelError,
    OnText,
    Prices,
    TextDelta,
)
from ...values import InvalidValue, Json, SalvorError, clone, describe_exception, to_json
from ..budgets import await_budget
from ..errors import ModelFailed
from ..meters import WorstCase
from ..request import ModelRequest
from ..results import Reply
from ..scheduling.lane import Lane
from ..scheduling.scheduler import CallKind
from ..waits import await_retry
from .attempts import backoff
from .interceptors import intercept_model
from .prices import prices_with

ModelIntent: TypeAlias = Event[kinds.ModelCallRequested]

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
    failures: int = 0
    cut_off: int = 0
    worst: WorstCase | None = None

    async def run(self) -> Reply:
        lane, rounds = self.lane, 0
        while True:
            outcome = await self._attempt()
            if outcome.kind == "ModelCallFailed" and "retrying" in outcome.payload:
                continue
            if await await_retry(lane, outcome):
                rounds, self.failures, self.cut_off = rounds + 1, 0, 0
                continue
            await lane.commit_result()
            if outcome.kind == "ModelCallCompleted":
                return Reply(clone(outcome.payload["response"]), outcome)
            error = outcome.payload.get("error")
            message = f"the call to model `{self.request.model}` failed: {error}"
            outage = "retryable" in outcome.payload and rounds < _OUTAGE_ROUNDS
            retry_in = backoff(rounds + 1, 30.0, 900.0) if outage else None
            raise ModelFailed(Failure("model", message, self.failures), outcome, retry_in=retry_in)

    async def _attempt(self) -> AnyEvent:
        lane, pause = self.lane, 0.0
        if await await_budget(lane, self._worst_case):
            stands = self.own_wording and lane.before_upgrade
            compared = {} if stands else {"request_hash": self.request.hash}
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
            client = self._client()
            intent = lane.emit(kinds.ModelCallRequested, self._intent())
            self._reserve(intent, *self._worst_case())
            outcome, pause = await self._send(client, intent)
        assert outcome.kind == "ModelCallCompleted" or outcome.kind == "ModelCallFailed"
        response: Json = outcome.payload.get("response", {})
        usage = response.get("usage", {})
        tokens = sum(usage.get(name) or 0 for name in _TOKEN_COUNTS)
        failed, cost = outcome.kind == "ModelCallFailed", outcome.payload.get("cost_usd", 0.0)
        for meter in lane.scope.meters:
            meter.charge(intent, failed, tokens, cost)
            meter.add_time(intent, outcome)
        if usage.get("input_tokens"):
            self.request.measured(tokens)
        if outcome.kind == "ModelCallFailed":
            self.failures += "redone" not in outcome.payload
            self.cut_off += "redone" in outcome.payload
        if pause:
            with lane.in_call(CallKind.OTHER):
                lane.yield_turn()
                await lane.commit_result()
                await lane.commit()
                await lane.services.clock.sleep(pause)
        return outcome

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
        cost = _charge(self._most_it_costs() if worst is None else worst)
        return lane.close_call(intent, kinds.ModelCallFailed, {**fields, **cost, "redone": True})

    async def _send(self, client: ModelClient, intent: ModelIntent) -> tuple[AnyEvent, float]:
        lane, services = self.lane, self.lane.services
        await lane.confirm_ownership(CallKind.MODEL)
        try:
            if services.before_model_call is not None:
                await services.before_model_call(lane.run_id)
            body = self.request.body()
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
            fields = present(
                error=to_json(str(error) or describe_exception(raised)),
                retryable=error.retryable or None,
                retrying=again or None,
            ) | (_charge(worst_case_of(intent)) if error.billed else {})
            services.on_text(AttemptRestarted(intent.run_id, intent.seq, lane.name))
            return lane.close_call(intent, kinds.ModelCallFailed, fields), pause * again
        usage = {name: response["usage"][name] for name in _TOKEN_COUNTS[:2]}
        if cached := sum(response["usage"].get(name) or 0 for name in _TOKEN_COUNTS[2:]):
            usage["cache_tokens"] = cached
        fields = {"response": response, "usage": usage, **cost}
        return lane.close_call(intent, kinds.ModelCallCompleted, fields), 0.0

    def _relay(self, intent: ModelIntent) -> OnText:
        offset = 0

        def relay(text: str) -> None:
            nonlocal offset
            delta = TextDelta(intent.run_id, intent.seq, intent.lane, text, offset=offset)
            offset += len(text)
            self.lane.services.on_text(delta)
            try:
                if self.on_text is not None:
                    self.on_text(text)
            except Exception:  # A display that fails must not cost a reply that is paid for.
                logger.exception("An on_text callback failed")

        return relay

    def _intent(self) -> dict[str, Json]:
        reserved = self._worst_case().cost_usd or None
        return present(
            request_hash=self.request.hash,
            request_body=self.request.body() if self.record_prompt else None,
            model=self.request.model,
            reserved_usd=reserved,
            worst_case_usd=None if reserved else self._most_it_costs(),
        )

    def _most_it_costs(self) -> float | None:
        """The worst case without a cost limit, where a price that is missing stops nothing."""
        try:
            if (prices := self._prices(limit=False)) is None:
                return None
            return prices.worst_case(self.request.token_bound, self.request.max_tokens)
        except Exception:
            return None

    def _worst_case(self) -> WorstCase:
        request = self.request
        tokens, cost = request.token_bound + request.max_tokens, 0.0
        if self.worst is None or self.worst.tokens != tokens:  # A price list can be slow to ask.
            if any("cost_usd" in account.limits for account in self.lane.scope.meters):
                try:
                    prices = self._prices(limit=True)
                except ConfigError as error:
                    raise self.lane.halt(error) from None
                assert prices is not None
                cost = prices.worst_case(request.token_bound, request.max_tokens)
            self.worst = WorstCase(cost, tokens)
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


def _charge(worst: float | None) -> dict[str, Json]:
    """The fields of an attempt that may have been billed, though it has no `usage`."""
    return {"unpriced": True} if worst is None else {"cost_usd": worst}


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
