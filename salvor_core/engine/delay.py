"""A delay node: a durable sleep, after which the value goes on unchanged."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..context import RunCtx
from ..graph import Step
from ..values import Json
from .routing import Visit

if TYPE_CHECKING:
    from .walk import Walk


async def run(ctx: RunCtx, walk: Walk, step: Step, value: Json) -> Visit:
    await ctx.sleep(step.spec["seconds"])
    return Visit(value)
