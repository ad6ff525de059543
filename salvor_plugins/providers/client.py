"""One streamed attempt over HTTP. A subclass builds its API's requests and reads its replies."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple
from urllib.parse import quote

from salvor_core import Json, SalvorError
from salvor_core.specs import ConfigError, ModelClient, ModelError, ModelLimits, OnText, Surcharge
from salvor_core.toolkit import brief, decode, describe_exception, serialize

from .blocks import estimate_tokens, make_ids_unique, wire_name
from .catalog import BUILT_IN, Provider
from .diagnosis import is_slip
from .failures import Refusal, refused, reworded
from .history import has_attachments, left_out, truly_typed, with_attachments, without_signatures
from .keys import Key, Keys, redact
from .limits import Load, limiter_for
from .listing import entry_for
from .mending import Lessons, Mend, Mends
from .offers import ChatText, Offer, Strictness, offer_for
from .settings import Settings
from .sizes import Sizes
from .sse import EventSplitter
from .surcharges import surcharges_of

if TYPE_CHECKING:
    import httpx

    from .pool import Pool

MAX_REPLY_BYTES = 256 * 2**20  # A stream spends some 200 bytes on each token.
MAX_ERROR_BYTES = 2**20
_DRAIN_SECONDS = 1
PROBE_SECONDS = 2
_USUAL_REPLY_TOKENS = 4096  # What a rate limit expects of a reply that is allowed more.
_BAD_SHAPE = (ValueError, TypeError, LookupError, AttributeError, RecursionError)

_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_creation_input_tokens",
    "cache_read_input_tokens",
)
_PRICED_DETAILS = (
    ("cache_creation", "ephemeral_1h_input_tokens"),
    ("server_tool_use", "web_search_requests"),
)
_TEXT_FIELDS = {
    "text": ("text",),
    "commentary": ("text",),
    "tool_use": ("id", "name"),
    "tool_result": ("tool_use_id",),
}
# A setting for one of these would undo the recorded request, or the money reserved for it.
_RESERVED = {"model", "messages", "input", "system", "instructions", "stream", "n"} | {
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
}


class Reply(ABC):
    """Assembles one reply. Data of the wrong shape may raise anything in `_BAD_SHAPE`."""

    ended = False  # Whether the stream's last event has come.

    @abstractmethod
    def add(self, event: Json) -> str:
        """Take an event, and return the reply text in it."""

    @abstractmethod
    def add_whole(self, body: Json) -> str:
        """Take the reply of a server that does not stream, and return its text."""

    def remaining_text(self) -> str:
        """After the last event, the reply text that was held back."""
        return ""

    @abstractmethod
    def response(self) -> dict[str, Json]:
        """The reply in the shape of Messages. Raises `ModelError` if it is incomplete."""


class _Draft(NamedTuple):
    """A request in the form in which it is sent."""

    body: bytes
    offer: Offer
    mends: Mends


class HttpModelClient(ModelClient):
    """`settings` are the fields of `Settings`; `provider` supplies their defaults."""

    default_provider: ClassVar[str]
    path: ClassVar[str]
    name_limit: ClassVar[int] = 64
    limited_counts: ClassVar[tuple[str, ...]] = (_COUNTS[0], *_COUNTS[2:])  # Of input, in `usage`.

    def __init__(self, provider: str | Provider | None = None, /, **settings: Any) -> None:
        if not isinstance(provider, Provider):
            api = BUILT_IN[self.default_provider].api
            known = {name: entry for name, entry in BUILT_IN.items() if entry.api == api}
            if (provider := known.get(provider or self.default_provider)) is None:
                raise ConfigError(f"{type(self).__name__} serves only {', '.join(known)}")
        self.provider = provider
        self.settings = Settings.read(provider, settings)
        self.max_retries = self.settings.max_retries
        self.limiter = limiter_for(self.settings.base_url)
        self._keys, self._lessons = Keys(provider, self.settings), Lessons()
        self._sizes = Sizes(provider.name, self._ask_server, self._listed_window)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.provider.name} {self.settings.base_url}>"

    @abstractmethod
    def build(self, request: dict[str, Json], offer: Offer, mends: Mends) -> dict[str, Json]:
        """The API's body for a request, less the model and the token limit.

        It holds the agent's settings too, which win over the client's own choices.
        """

    @abstractmethod
    def new_reply(self, request: dict[str, Json]) -> Reply: ...

    @abstractmethod
    def strictness(self, model_id: str, history: list[Json]) -> Strictness:
        """What the model is known to be able to keep to."""

    def url(self, model_id: str) -> str:
        return self.settings.base_url + self.path

    def headers(self, key: Key | None) -> dict[str, str]:
        own = {"content-type": "application/json", "user-agent": "salvor"}
        return own | (self.key_headers(key) if key else {}) | dict(self.settings.headers)

    def key_headers(self, key: Key) -> dict[str, str]:
        return {"authorization": f"Bearer {key.secret}"}

    def limited_as(self, model_id: str) -> str:
        """The name under which the provider counts a model's calls against its rate limits."""
        return model_id

    def limited_input(self, request: dict[str, Json], estimate: int) -> int:
        """How many of a request's input tokens are likely to count against a rate limit."""
        return estimate

    def check(self) -> None:
        self._keys.check()

    async def limits(self, model: str) -> ModelLimits:
        window, reply = self.settings.context_window, self.settings.max_reply_tokens
        if window and (reply or self.provider.self_hosted):
            return ModelLimits(window, reply)
        known = await self._sizes.of(self.provider.model_id(model))
        return ModelLimits(window or known.window, reply or known.reply)

    def surcharges(self, settings: Mapping[str, Json]) -> Iterator[Surcharge]:
        self._refuse_reserved(settings)
        return surcharges_of(settings, self.provider.api)

    async def close(self) -> None:
        if "_pool" in vars(self):
            await self._pool.close()

    async def complete(self, request: dict[str, Json], on_text: OnText) -> Json:
        text, keys = ChatText(request, on_text), list[Key | None]()
        try:
            response = await self._attempt(request, text, keys)
        except ConfigError as error:
            failure = ModelError(str(error), billed=False)
        except ModelError as error:
            said = brief(redact(str(error), keys, self.settings.headers), 600)
            failure = reworded(
                error,
                f"{self.provider.name} at {self.settings.base_url}: {said}",
                attached=isinstance(error, Refusal) and has_attachments(request["messages"]),
                replying=text.began,
            )
        else:
            text.end()
            return response
        # Raised outside `except`, so that the original error, which may quote the key, is dropped.
        raise failure

    async def _attempt(
        self, request: dict[str, Json], text: ChatText, keys: list[Key | None]
    ) -> Json:
        """Send the request, and again after a refusal that a new key or a mend may get past.

        Each key that is used is added to `keys`.
        """
        draft = self._draft(request, self._lessons.mends_for(request))
        keys.append(key := await self._keys.current())
        while True:
            try:
                response = await self._send(request, draft, key, text.add)
            except Refusal as refusal:
                if draft.offer.format and is_slip(refusal.said):
                    self._lessons.give_up_strictness(request)  # The retry offers the tool instead.
                if text.began:
                    raise
                if refusal.status == 401 and len(keys) == 1:
                    keys.append(key := await self._keys.current(refused=key))
                    if key != keys[0]:
                        continue
                drafts = (self._draft(request, m) for m in draft.mends.after(refusal, request))
                if (mended := next((d for d in drafts if d.body != draft.body), None)) is None:
                    raise _with_advice(refusal, key) from None
                draft = mended
            else:
                self._lessons.learn(request, draft.mends, response["stop_reason"])
                self._sizes.replied(self.provider.model_id(request["model"]))
                if await self._filled_window(request, response):
                    response["stop_reason"] = "model_context_window_exceeded"
                return response

    async def _filled_window(self, request: dict[str, Json], response: Json) -> bool:
        """A self-hosted server has one finish reason for a full window and for the reply limit."""
        usage = response["usage"]
        early = usage["output_tokens"] < request["max_tokens"] and "estimated" not in usage
        if not (self.provider.self_hosted and response["stop_reason"] == "max_tokens" and early):
            return False
        window = (await self.limits(request["model"])).window
        return window is not None and sum(usage[name] or 0 for name in _COUNTS) >= window - 1

    async def _send(
        self, request: dict[str, Json], draft: _Draft, key: Key | None, on_text: OnText
    ) -> Json:
        settings, model_id = self.settings, self.provider.model_id(request["model"])
        limits = Load(
            settings.requests_per_minute or 0,
            settings.tokens_per_minute or 0,
            settings.input_tokens_per_minute or 0,
            settings.output_tokens_per_minute or 0,
        )
        allowance = self.limiter.allowance(
            self._keys.account(key), self.limited_as(model_id), limits
        )
        estimate = estimate_tokens(draft.body)
        expected = min(request["max_tokens"], _USUAL_REPLY_TOKENS)
        ticket = await allowance.admit(
            Load.of_call(self.limited_input(request, estimate), expected)
        )
        reply, url = self.new_reply(request), self.url(model_id)
        if settings.api_version:
            url += f"?api-version={quote(settings.api_version, safe='')}"
        try:
            await self._exchange(url, draft.body, key, reply, on_text)
            if rest := reply.remaining_text():
                on_text(rest)
            with _reading():
                response = self._finish(reply.response(), request, draft.offer, estimate)
        except ModelError as error:
            if not error.billed:
                allowance.settle(ticket, Load.of_call(0, 0))
            if error.retry_after:
                allowance.pause(error.retry_after)
            raise
        usage = response["usage"]
        used = sum(usage[name] or 0 for name in self.limited_counts)
        allowance.settle(ticket, Load.of_call(used, usage["output_tokens"]))
        return response

    def _refuse_reserved(self, settings: Mapping[str, Json]) -> None:
        if taken := sorted(settings.keys() & {*_RESERVED, self.settings.max_tokens_field}):
            raise ConfigError(
                f"`{taken[0]}` cannot be one of an agent's settings; Salvor sets it from the agent"
                " (`max_response_tokens` limits the reply)"
            )

    def _draft(self, request: dict[str, Json], mends: Mends) -> _Draft:
        settings = dict(request.get("settings") or {})
        self._refuse_reserved(settings)
        model_id = self.provider.model_id(request["model"])
        try:
            change = truly_typed if self.settings.attachments else left_out
            messages = with_attachments(request["messages"], change)
            if mends.stale:
                messages = without_signatures(messages, mends.stale)
            strictness = self.strictness(model_id, messages)
            if self.settings.strict is False or Mend.NOT_STRICT in mends:
                strictness = Strictness(strictness.rules)
            elif self.settings.strict and not strictness.tools:
                strictness = Strictness(strictness.rules, tools=True)
            offer = offer_for(request, strictness)
            # The provider's own tools, such as web search, join the agent's.
            added = settings.pop("tools", None) or ()
            adapted = request | {"model": model_id, "messages": messages, "settings": settings}
            body = self.build(adapted, offer, mends)
            body["tools"] = [*body["tools"], *added] or None
        except _BAD_SHAPE as error:
            raise ConfigError(
                f"the request does not have the shape of Messages: {describe_exception(error)}"
            ) from None
        limit_field = self.settings.max_tokens_field
        if Mend.MAX_COMPLETION_TOKENS in mends:
            limit_field = "max_completion_tokens"
        body |= {"model": model_id, limit_field: request["max_tokens"], "stream": True}
        return _Draft(serialize({k: v for k, v in body.items() if v is not None}), offer, mends)

    @cached_property
    def _pool(self) -> "Pool":
        from .pool import Pool

        return Pool(self.settings.base_url, self.settings.timeout_seconds)

    def _listed_window(self, model_id: str) -> int | None:
        entry = entry_for(self.provider, model_id, self.settings.base_url)
        return entry.model.context_window if entry else None

    async def _ask_server(self, path: str, body: Json) -> Json:
        import httpx

        url = self.settings.base_url.removesuffix("/v1") + path
        with suppress(httpx.HTTPError, httpx.InvalidURL, OSError, SalvorError, *_BAD_SHAPE):
            async with asyncio.timeout(PROBE_SECONDS):
                headers = self.headers(await self._keys.current())
                async with self._pool.send(url, body and serialize(body), headers) as response:
                    answer = await _start_of(response)
                    return decode(answer) if response.is_success else None
        return None

    async def _exchange(
        self, url: str, body: bytes, key: Key | None, reply: Reply, on_text: OnText
    ) -> None:
        import httpx

        try:
            async with self._pool.send(url, body, self.headers(key)) as response:
                if not response.is_success:
                    raise refused(response.status_code, response.headers, await _start_of(response))
                await _read(_chunks(response), reply, on_text)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise ModelError(
                f"cannot connect ({describe_exception(error)}); check the server and `base_url`",
                retryable=True,
                billed=False,
            ) from None
        except httpx.TimeoutException:
            silence = f"nothing came for {self.settings.timeout_seconds:g} s (`timeout_seconds`)"
            raise ModelError(silence, retryable=True) from None
        except httpx.InvalidURL as error:
            raise ModelError(f"`base_url` is not usable: {error}", billed=False) from None
        except (httpx.HTTPError, OSError) as error:
            lost = f"the connection was lost ({describe_exception(error)})"
            raise ModelError(lost, retryable=True) from None

    def _finish(
        self, response: dict[str, Json], request: Json, offer: Offer, input_tokens: int
    ) -> Json:
        names = {wire_name(t["name"], self.name_limit): t["name"] for t in request.get("tools", ())}
        content = response["content"]
        for block in content:
            if block["type"] == "tool_use":
                block["name"] = names.get(block["name"], block["name"])
        offer.restore(response)
        make_ids_unique(content, request["messages"])
        usage = response["usage"] = dict.fromkeys(_COUNTS) | response["usage"]
        _check_shape(response)
        if usage["input_tokens"] is None:
            usage |= {"input_tokens": input_tokens, "estimated": True}
        if usage["output_tokens"] is None:
            output_tokens = min(estimate_tokens(serialize(content)), request["max_tokens"])
            usage |= {"output_tokens": output_tokens, "estimated": True}
        return response


def _check_shape(response: Json) -> None:
    """Refuse a malformed reply now: once recorded, it is sent with every later request."""
    if not isinstance(response["stop_reason"], str | None):
        raise TypeError("`stop_reason` is not text")
    for block in response["content"]:
        for name in ("type", *_TEXT_FIELDS.get(block["type"], ())):
            if not isinstance(block[name], str):
                raise TypeError(f"a block's `{name}` is not text")
    usage = response["usage"]
    counts = [usage[name] for name in _COUNTS]
    counts += [(usage.get(table) or {}).get(name) for table, name in _PRICED_DETAILS]
    if any(count is not None and (type(count) is not int or count < 0) for count in counts):
        raise TypeError("`usage` holds something that is not a count")


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except _BAD_SHAPE as error:
        unreadable = f"the reply is not what this API sends ({describe_exception(error)})"
        raise ModelError(unreadable, retryable=True) from None


async def _start_of(response: "httpx.Response") -> bytes:
    import httpx

    body = bytearray()
    with suppress(httpx.HTTPError):  # The status alone says whether the call was turned away.
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > MAX_ERROR_BYTES:
                break
    return bytes(body)


def _with_advice(refusal: Refusal, key: Key | None) -> ModelError:
    if refusal.status != 401:
        return refusal
    advice = f"check the key in {key.source}" if key else "no key was sent; set `api_key_env`"
    return ModelError(f"{refusal}; {advice}", retryable=refusal.retryable, billed=False)


async def _chunks(response: "httpx.Response") -> AsyncIterator[bytes]:
    size = 0
    async for chunk in response.aiter_bytes():
        if (size := size + len(chunk)) > MAX_REPLY_BYTES:
            raise ModelError(f"the reply is past the limit of {MAX_REPLY_BYTES >> 20} MB")
        yield chunk


async def _read(chunks: AsyncIterator[bytes], reply: Reply, on_text: OnText) -> None:
    """Servers mislabel both streams and whole replies, so the first character tells them apart."""
    start = b""
    async for chunk in chunks:
        if start := chunk.lstrip():
            break
    if not start.startswith(b"{"):
        await _read_stream(start, chunks, reply, on_text)
        return
    body = b"".join([start, *[chunk async for chunk in chunks]])
    with _reading():
        text = reply.add_whole(decode(body))
    if text:
        on_text(text)


async def _read_stream(
    chunk: bytes, chunks: AsyncIterator[bytes], reply: Reply, on_text: OnText
) -> None:
    import httpx

    splitter = EventSplitter()
    while chunk:
        pieces = []
        with _reading():
            for data in splitter.feed(chunk):
                if data == b"[DONE]":
                    reply.ended = True
                if not reply.ended:
                    pieces.append(reply.add(decode(data)))
            text = "".join(pieces)
        if text:
            on_text(text)
        chunk = b"" if reply.ended else await anext(chunks, b"")
    # Reading to the end lets the connection be used again. The reply is whole either way.
    with suppress(httpx.HTTPError, TimeoutError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            async for _ in chunks:
                pass
