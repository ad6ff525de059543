"""How many tokens a model takes and gives: from a list if it is hosted, or from its server."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import TypeAlias
from urllib.parse import quote

from salvor_core import Json
from salvor_core.specs import ModelLimits

from .loops import PerLoop

# Gets a path from the server's root, or posts a body to it. Gives None unless JSON comes back.
Ask: TypeAlias = Callable[[str, Json], Awaitable[Json]]

# Its least default. Ollama drops the oldest messages of a longer request, and does not say so.
OLLAMA_WINDOW = 4096

# The first match counts. A family's window stands in where the price list has none.
_FAMILIES = (
    (r"claude-3[-.]7", 200_000, 64_000),
    (r"claude-3[-.]5", 200_000, 8192),
    (r"claude-3", 200_000, 4096),
    (r"claude-opus-4(?![-.][5-9])", 200_000, 32_000),
    (r"claude-\w+-4(?![-.][6-9])", 200_000, 64_000),
    (r"claude-[a-z]+-\d", 200_000, 128_000),
    (r"gpt-3\.?5", 16_385, 4096),
    (r"gpt-4o-2024-05-13|gpt-4-(turbo|\d+-preview)", 128_000, 4096),
    (r"gpt-4(-\d+)?$", 8192, 4096),
    (r"gpt-4o|gpt-.*chat", 128_000, 16_384),
    (r"gpt-4\.1", 1_000_000, 32_768),
    (r"gpt-[5-9]", 400_000, 128_000),
    (r"gpt-oss", 131_072, 32_768),
    (r"(^|/)o[134]\b", 200_000, 100_000),
    (r"gemini-(1|2\.0)", 1_000_000, 8192),
    (r"gemini-", 1_000_000, 65_536),
    (r"deepseek-(flash|v4)", 1_000_000, 393_216),
    (r"deepseek-chat", 128_000, 8192),
)
_SET_ASIDE = 128_000  # GPT-5 and later keep this much of the window for the reply, used or not.


def hosted_limits(model: str, listed_window: int | None) -> ModelLimits:
    name = model.lower()
    window, reply = next((s for pattern, *s in _FAMILIES if re.search(pattern, name)), (None, None))
    window = listed_window or window
    if window and window >= 400_000 and re.search(r"gpt-[5-9]", name):
        window -= _SET_ASIDE
    return ModelLimits(window, reply)


async def served_window(server: str, model: str, ask: Ask) -> int | None:
    """The window that a self-hosted model was loaded with, if its server says."""
    try:
        window = await _PROBES[server](model, ask)
    except (TypeError, LookupError, AttributeError):  # Some other server has that address.
        return None
    return window if type(window) is int and window > 0 else None


async def _llamacpp(model: str, ask: Ask) -> Json:
    return (await ask(f"/props?model={quote(model)}", None))["default_generation_settings"]["n_ctx"]


async def _vllm(model: str, ask: Ask) -> Json:
    listed = (await ask("/v1/models", None))["data"]
    return {entry["id"]: entry.get("max_model_len") for entry in listed}[model]


async def _lmstudio(model: str, ask: Ask) -> Json:
    listed = (await ask("/api/v0/models", None))["data"]
    return {entry["id"]: entry.get("loaded_context_length") for entry in listed}[model]


async def _ollama(model: str, ask: Ask) -> Json:
    for loaded in (await ask("/api/ps", None))["models"]:
        if loaded["name"] in (model, f"{model}:latest") and loaded.get("context_length"):
            return loaded["context_length"]
    shown = await ask("/api/show", {"model": model})
    about = shown.get("model_info") or {}
    trained = about.get(f"{about.get('general.architecture')}.context_length")
    if model.endswith((":cloud", "-cloud")):
        return trained
    chosen = re.search(r"^num_ctx\s+(\d{1,9})", shown.get("parameters") or "", re.MULTILINE)
    return min(int(chosen[1]), trained or int(chosen[1])) if chosen else None


_PROBES = {"llamacpp": _llamacpp, "vllm": _vllm, "lmstudio": _lmstudio, "ollama": _ollama}


class Sizes:
    """What one client knows of its models' sizes.

    A self-hosted server is asked once. If it cannot say, as before it has loaded the model, it is
    asked once more after the model's first reply.
    """

    def __init__(self, server: str, ask: Ask, listed_window: Callable[[str], int | None]) -> None:
        self._server, self._ask, self._listed_window = server, ask, listed_window
        self._known: dict[str, ModelLimits] = {}
        self._replied: set[str] = set()
        self._guessed: set[str] = set()
        self._asking = PerLoop(asyncio.Lock)

    async def of(self, model: str) -> ModelLimits:
        if model not in self._known:
            async with self._asking.get():
                if model not in self._known:
                    self._known[model] = await self._find(model)
        return self._known[model]

    def replied(self, model: str) -> None:
        if model not in self._replied:
            self._replied.add(model)
            if model in self._guessed:
                self._known.pop(model, None)

    async def _find(self, model: str) -> ModelLimits:
        if self._server not in _PROBES:
            return hosted_limits(model, self._listed_window(model))
        if (window := await served_window(self._server, model, self._ask)) is None:
            self._guessed.add(model)
        return ModelLimits(window or (OLLAMA_WINDOW if self._server == "ollama" else None))
