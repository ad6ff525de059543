"""Azure's two forms of URL.

The v1 form is OpenAI's, under `/openai/v1`. The older one has a dated `api-version`, and its Chat
Completions have the deployment in their path.
"""

import re
from urllib.parse import quote, urlsplit

_FIRST_WITH_RESPONSES = "2025-03"


def root_of(url: str, version: str | None) -> str:
    """The base URL, given the resource's endpoint or any URL that the portal shows."""
    url = url.removesuffix("/chat/completions").removesuffix("/responses")
    if "/openai/" not in urlsplit(url).path and not url.endswith("/v1"):
        return url.removesuffix("/openai") + ("/openai" if _dated(version) else "/openai/v1")
    return url


def has_responses(root: str, version: str | None) -> bool:
    too_early = root.endswith("/openai") and (version or "") < _FIRST_WITH_RESPONSES
    return "/deployments/" not in root and not too_early


def chat_root(root: str, deployment: str) -> str:
    return f"{root}/deployments/{quote(deployment, safe='')}" if root.endswith("/openai") else root


def _dated(version: str | None) -> bool:
    return bool(re.match(r"\d{4}-", version or ""))
