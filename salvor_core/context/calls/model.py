"""A recorded model call. Each attempt has its own intent, and under a cost limit its own money.

The provider may bill an attempt in full though its reply never arrives. So each intent records its
worst case where a price is known, and that is the charge for an attempt that is cut off.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from ...log import Event, Failure, present, worst_case_of
from ...specs import (
    AttemptRestarted,
    ConfigError,
    ModelClient,
    ModelError,
    OnText,
    Prices,
    Surcharge,
    TextDelta,
)
from ...values import InvalidValue, Json, SalvorError, brief, clone, describe_exception, to_json
from ..backoff import backoff
from ..budgets import WorstCase, charge, clear_budgets, reserve
from ..errors import ModelFailed
from ..results import Reply
from ..scheduling.lane import Lane
from ..waits import await_retry
from .request import ModelRequest

_TOKEN_COUNTS = (
    *("input_tokens", "output_tokens"),
    *("cache_creation_input_tokens", "cache_read_input_tokens"),
)
_LONGEST_PAUSE = 120.0  # A provider that asks for more than this parks the run instead.
_OUTAGE_ROUNDS = 20  # Times that a worker comes back to an outage before leaving it to a person.
_MOST_CUT_OFF = 5  # Attempts in a row. A call that kills its driver must not be paid for forever.
_PRICING = "pricing=Pricing(input_per_mtok=..., output_per_mtok=...)"

logger = logging.getLogger("salvor")


def prices_with(
    surcharges: Iterable[Surcharge], model: str, prices: Prices | None, declared: bool, limit: bool
) -> Prices | None:
    """The prices of a call, or None if they would be wrong.

    Under a cost `limit`, raises `ConfigError` unless they also give its worst case.
    """
    subject = f"the model `{model}`"
    for kind, name, value in surcharges:
        if limit and kind != "rate":
            raise ConfigError(
                f"A cost budget cannot hold for {subject} with {_setting(name, value)}, which lets"
                " the provider add charges that have no known bound. Remove the setting, or limit"
                " steps and tokens in place of cost."
            )
        if prices is not None and kind != "tokens" and not (declared and kind == "rate"):
            including = getattr(prices, "including", None)
            prices = including and including(name, value)
            if prices is None and limit:
                raise ConfigError(
                    f"A cost budget needs a price for {subject} with {_setting(name, value)}, and"
                    f" none is known. Remove the setting, or give the agent {_PRICING} at the rates"
                    " that apply with it, cache_write_per_mtok included."
                )
    if prices is None and limit:
        raise ConfigError(
            f"A cost budget needs a price for {subject}, and none is known. Give the agent"
            f" {_PRICING}."
        )
    return prices


def _setting(name: str, value: str) -> str:
    return f"the setting `{brief(name)}`" + (f" ({brief(value)})" if value else "")


@dataclass
class ModelCall:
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
            if "retrying" in outcome.payload:
                continue
            if await await_retry(lane, outcome):
                rounds, self.failures, self.cut_off = rounds + 1, 0, 0
                continue
            await lane.hand_over()
            if outcome.kind == "ModelCallCompleted":
                return Reply(clone(outcome.payload["response"]), outcome)
            message = f"the call to model `{self.request.model}` failed: {outcome.payload['error']}"
            outage = "retryable" in outcome.payload and rounds < _OUTAGE_ROUNDS
            retry_in = backoff(rounds + 1, 30.0, 900.0) if outage else None
            raise ModelFailed(Failure("model", message, self.failures), outcome, retry_in=retry_in)

    async def _attempt(self) -> Event:
        lane, pause = self.lane, 0.0
        if await clear_budgets(lane, self._worst_case):
            stands = self.own_wording and lane.before_upgrade
            compared = {} if stands else {"request_hash": self.request.hash}
            intent = lane.take("ModelCallRequested", compared)
            reserve(lane, intent)
            if lane.session.watcher is not None:
                lane.session.watcher.request(intent, self.request)
            if not lane.next_if("ModelCallCompleted"):
                following = await lane.replayed()
                if following is not None and following.kind == "RunFailed":
                    raise lane.session.halt()  # So Salvor (Rust) ends a run whose call failed.
            outcome = await lane.recorded_outcome(intent) or self._give_up_on(intent)
        else:
            client = self._client()
            lane.calling = "model"
            intent = lane.emit("ModelCallRequested", self._intent())
            reserve(lane, intent, self._worst_case().tokens)
            outcome, pause = await self._send(client, intent)
        usage = outcome.payload.get("response", {}).get("usage", {})
        tokens = sum(usage.get(name) or 0 for name in _TOKEN_COUNTS)
        charge(lane, intent, outcome, tokens)
        if usage.get("input_tokens"):
            self.request.measured(tokens)
        if outcome.kind == "ModelCallFailed":
            self.failures += "redone" not in outcome.payload
            self.cut_off += "redone" in outcome.payload
        if pause:
            lane.calling = "pause"
            lane.leave_line()
            await lane.hand_over()
            await lane.commit()
            await lane.session.services.clock.sleep(pause)
        lane.calling = None
        return outcome

    def _give_up_on(self, intent: Event) -> Event:
        """Close an attempt that an earlier drive left open."""
        lane, worst = self.lane, worst_case_of(intent)
        lane.session.services.on_text(AttemptRestarted(intent.run_id, intent.seq, lane.name))
        fields = {"error": "it was cut off", "retrying": True}
        if self.cut_off + 1 >= _MOST_CUT_OFF:
            fields = {"error": f"it was cut off {self.cut_off + 1} times in a row"}
        cost = _charge(self._most_it_costs() if worst is None else worst)
        return lane.close_call(intent, "ModelCallFailed", {**fields, **cost, "redone": True})

    async def _send(self, client: ModelClient, intent: Event) -> tuple[Event, float]:
        lane, services = self.lane, self.lane.session.services
        await lane.commit_intent()
        try:
            complete = partial(client.complete, self.request.body(), self._relay(intent))
            response = _checked(await services.around_call("model", intent, complete))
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
            return lane.close_call(intent, "ModelCallFailed", fields), pause * again
        usage = {name: response["usage"][name] for name in _TOKEN_COUNTS[:2]}
        if cached := sum(response["usage"].get(name) or 0 for name in _TOKEN_COUNTS[2:]):
            usage["cache_tokens"] = cached
        fields = {"response": response, "usage": usage, **cost}
        return lane.close_call(intent, "ModelCallCompleted", fields), 0.0

    def _relay(self, intent: Event) -> OnText:
        offset = 0

        def relay(text: str) -> None:
            nonlocal offset
            delta = TextDelta(intent.run_id, intent.seq, intent.lane, text, offset=offset)
            offset += len(text)
            self.lane.session.services.on_text(delta)
            try:
                if self.on_text is not None:
                    self.on_text(text)
            except Exception:  # A display that fails must not cost a reply that is paid for.
                logger.exception("An on_text callback failed")

        return relay

    def _intent(self) -> dict[str, Json]:
        reserved = self._worst_case().cost_usd or None
        return present(
            seq=self.lane.session.journal.state.next_seq,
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
            if any("cost_usd" in account.limits for account in self.lane.accounts):
                try:
                    prices = self._prices(limit=True)
                except ConfigError as error:
                    raise self.lane.session.halt(error) from None
                assert prices is not None
                cost = prices.worst_case(request.token_bound, request.max_tokens)
            self.worst = WorstCase(cost, tokens)
        return self.worst

    def _prices(self, limit: bool) -> Prices | None:
        model, settings = self.request.model, self.request.settings
        prices = self.pricing or self.lane.session.services.prices_for(model)
        surcharges = self._client().surcharges(settings) if settings else ()
        return prices_with(surcharges, model, prices, self.pricing is not None, limit)

    def _client(self) -> ModelClient:
        try:
            return self.lane.session.services.client_for(self.request.model, self.own_client)
        except SalvorError as error:  # It depends on this process, so a flow must not catch it.
            raise self.lane.session.halt(error) from None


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
    raise InvalidValue("the client's response needs a list of `content` blocks, and `usage`")
