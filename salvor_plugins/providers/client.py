"""One streamed attempt over HTTP. A subclass builds its API's requests and reads its replies."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from salvor_core import Json
from salvor_core.specs import ConfigError, ModelClient, ModelError, ModelLimits, OnText, Surcharge
from salvor_core.toolkit import brief, decode, describe_exception, serialize

from .blocks import (
    estimate_tokens,
    has_attachments,
    make_ids_unique,
    wire_name,
    without_attachments,
)
from .catalog import BUILT_IN, Provider
from .failures import refused, reworded
from .limits import limiter_for
from .listing import entry_for
from .settings import Key, Settings, current_key, redact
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
_TEXT_FIELDS = {"text": ("text",), "tool_use": ("id", "name"), "tool_result": ("tool_use_id",)}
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

    @abstractmethod
    def response(self) -> dict[str, Json]:
        """The reply in the shape of Messages. Raises `ModelError` if it is incomplete."""


class HttpModelClient(ModelClient):
    """`settings` are the fields of `Settings`; `provider` supplies their defaults."""

    default_provider: ClassVar[str]
    path: ClassVar[str]
    name_limit: ClassVar[int] = 64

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
        self.limiter.limit(self.settings.requests_per_minute, self.settings.tokens_per_minute)
        self._sizes = Sizes(provider.name, self._ask_server, self._listed_window)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.provider.name} {self.settings.base_url}>"

    @abstractmethod
    def build(self, request: dict[str, Json]) -> dict[str, Json]:
        """The API's body for a request, less the model, the token limit and the settings."""

    @abstractmethod
    def new_reply(self) -> Reply: ...

    def headers(self, key: Key | None) -> dict[str, str]:
        own = {"content-type": "application/json", "user-agent": "salvor"}
        if key:
            own["authorization"] = f"Bearer {key.secret}"
        return own | {name.lower(): value for name, value in self.settings.headers.items()}

    def check(self) -> None:
        current_key(self.provider, self.settings)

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
        try:
            return await self._attempt(request, on_text)
        except ConfigError as error:
            raise ModelError(str(error), billed=False) from None

    async def _attempt(self, request: dict[str, Json], on_text: OnText) -> Json:
        body = self._body(request)
        input_tokens = estimate_tokens(body)
        ticket = await self.limiter.admit(input_tokens + request["max_tokens"])
        key = current_key(self.provider, self.settings)
        shown: list[str] = []

        def show(text: str) -> None:
            shown.append(text)
            on_text(text)

        try:
            reply = await self._exchange(body, key, show)
            with _reading():
                response = self._finish(reply.response(), request, input_tokens)
        except ModelError as error:
            failure = reworded(
                error,
                f"{self.provider.name} at {self.settings.base_url}:"
                f" {brief(redact(str(error), key, self.settings), 600)}",
                attached=has_attachments(request["messages"]),
                replying=bool(shown),
            )
        else:
            self._sizes.replied(self.provider.model_id(request["model"]))
            used = (response["usage"][name] or 0 for name in _COUNTS)
            self.limiter.settle(ticket, sum(used))
            return response
        if not failure.billed:
            self.limiter.settle(ticket, 0)
        if failure.retry_after:
            self.limiter.pause(failure.retry_after)
        # Raised outside `except`, so that the original error, which may quote the key, is dropped.
        raise failure

    def _refuse_reserved(self, settings: Mapping[str, Json]) -> None:
        if taken := sorted(settings.keys() & {*_RESERVED, self.settings.max_tokens_field}):
            raise ConfigError(
                f"`{taken[0]}` cannot be one of an agent's settings; Salvor sets it from the agent"
                " (`max_response_tokens` limits the reply)"
            )

    def _body(self, request: dict[str, Json]) -> bytes:
        settings = dict(request.get("settings") or {})
        self._refuse_reserved(settings)
        try:
            if not self.settings.attachments:
                plain = [
                    message | {"content": without_attachments(message["content"])}
                    for message in request["messages"]
                ]
                request = request | {"messages": plain}
            body = self.build(request)
            # The provider's own tools, such as web search, join the agent's.
            body["tools"] = [*body.get("tools", ()), *(settings.pop("tools", None) or ())] or None
        except _BAD_SHAPE as error:
            raise ConfigError(
                f"the request does not have the shape of Messages: {describe_exception(error)}"
            ) from None
        body |= settings
        body["model"] = self.provider.model_id(request["model"])
        body[self.settings.max_tokens_field] = request["max_tokens"]
        body["stream"] = True
        return serialize({name: value for name, value in body.items() if value is not None})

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
        with suppress(httpx.HTTPError, httpx.InvalidURL, OSError, ConfigError, *_BAD_SHAPE):
            headers = self.headers(current_key(self.provider, self.settings))
            async with (
                asyncio.timeout(PROBE_SECONDS),
                self._pool.send(url, body and serialize(body), headers) as response,
            ):
                answer = await _start_of(response)
                return decode(answer) if response.is_success else None
        return None

    async def _exchange(self, body: bytes, key: Key | None, on_text: OnText) -> Reply:
        import httpx

        reply, url = self.new_reply(), self.settings.base_url + self.path
        try:
            async with self._pool.send(url, body, self.headers(key)) as response:
                if not response.is_success:
                    raise await _refusal(response, key)
                if "json" in response.headers.get("content-type", ""):
                    await _read_whole(response, reply, on_text)
                else:
                    await _read_stream(response, reply, on_text)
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
        return reply

    def _finish(self, response: dict[str, Json], request: Json, input_tokens: int) -> Json:
        names = {wire_name(t["name"], self.name_limit): t["name"] for t in request.get("tools", ())}
        content = response["content"]
        make_ids_unique(content, request["messages"])
        usage = response["usage"] = dict.fromkeys(_COUNTS) | response["usage"]
        _check_shape(response)
        for block in content:
            if block["type"] == "tool_use":
                block["name"] = names.get(block["name"], block["name"])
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


async def _refusal(response: "httpx.Response", key: Key | None) -> ModelError:
    error = refused(response.status_code, response.headers, await _start_of(response))
    if response.status_code == 401:
        advice = f"check the key in {key.source}" if key else "no key was sent; set `api_key_env`"
        return ModelError(f"{error}; {advice}", retryable=error.retryable, billed=False)
    return error


async def _chunks(response: "httpx.Response") -> AsyncIterator[bytes]:
    size = 0
    async for chunk in response.aiter_bytes():
        if (size := size + len(chunk)) > MAX_REPLY_BYTES:
            raise ModelError(f"the reply is past the limit of {MAX_REPLY_BYTES >> 20} MB")
        yield chunk


async def _read_whole(response: "httpx.Response", reply: Reply, on_text: OnText) -> None:
    body = b"".join([chunk async for chunk in _chunks(response)])
    with _reading():
        text = reply.add_whole(decode(body))
    if text:
        on_text(text)


async def _read_stream(response: "httpx.Response", reply: Reply, on_text: OnText) -> None:
    import httpx

    splitter, chunks = EventSplitter(), _chunks(response)
    async for chunk in chunks:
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
        if reply.ended:
            break
    # Reading to the end lets the connection be used again. The reply is whole either way.
    with suppress(httpx.HTTPError, TimeoutError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            async for _ in chunks:
                pass
