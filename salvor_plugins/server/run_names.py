"""Lets a run's name hold a slash, sent as `%2F`.

The router sees a path after it is decoded, where `t%2F1` would be two segments. So such a name is
replaced by the UUID that it stands for, before anything else looks at the path.
"""

import re
from urllib.parse import unquote

from starlette.types import ASGIApp, Receive, Scope, Send

from salvor_core import run_uuid

_NAME_WITH_SLASH = re.compile(r".*/v1/runs/([^/]*%2[Ff][^/]*)(.*)")


class RunNames:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if match := _NAME_WITH_SLASH.fullmatch((scope.get("raw_path") or b"").decode("latin-1")):
            name, rest = map(unquote, match.groups())
            if scope["path"].endswith(name + rest):
                path = scope["path"].removesuffix(name + rest) + run_uuid(name) + rest
                scope = {**scope, "path": path}
        await self._app(scope, receive, send)
