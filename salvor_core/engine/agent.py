"""An agent node: a new conversation, whose answer is the output."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..context import RunCtx
from ..graph import Step
from ..loop import drive_loop
from ..values import Json
from .routing import Visit

if TYPE_CHECKING:
    from .walk import Walk


async def run(ctx: RunCtx, walk: Walk, step: Step, value: Json) -> Visit:
    agent, schema = walk.agents[step.spec["agent_hash"]], step.spec.get("output_schema", ...)
    return Visit(await drive_loop(ctx, agent, value, output_schema=schema, typed=False))
