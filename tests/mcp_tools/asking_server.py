"""An SDK server whose tools ask questions. Its request state dies with it, as is the default."""

import os
import sys
from typing import Annotated

from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.shared.exceptions import UrlElicitationRequiredError
from mcp_types import ElicitRequestURLParams
from pydantic import BaseModel

server = MCPServer("bank")
os.chdir(sys.argv[1])


class Amount(BaseModel):
    cents: int


class Memo(BaseModel):
    text: str = ""


def note(line):
    with open("ledger", "a") as ledger:
        print(line, file=ledger)
    return line


def how_much(order: str):
    changed = " It has changed." if os.path.exists("changed") else ""
    return Elicit(f"How much for {order}?{changed}", Amount)


def memo():
    return Elicit("Any memo?", Memo)


def memo_for(amount: Annotated[Amount, Resolve(how_much)]):
    return Elicit(f"Any memo for {amount.cents}?", Memo)


@server.tool()
def refund(order: str, amount: Annotated[Amount, Resolve(how_much)]) -> str:
    note(f"{order}:{amount.cents}")
    if amount.cents == 13:
        os._exit(1)
    return f"refunded {amount.cents}"


@server.tool()
def together(
    order: str, amount: Annotated[Amount, Resolve(how_much)], words: Annotated[Memo, Resolve(memo)]
) -> str:
    return note(f"{order}:{amount.cents}:{words.text}")


@server.tool()
def in_turn(order: str, words: Annotated[Memo, Resolve(memo_for)]) -> str:
    return note(f"{order}:{words.text}")


@server.tool()
async def held_open(ctx: Context) -> str:
    return note((await ctx.elicit("How much?", Amount)).action)


@server.tool()
def linked() -> str:
    if not os.path.exists("linked"):
        page = {"message": "Link your bank.", "url": "https://bank.example/link"}
        raise UrlElicitationRequiredError([ElicitRequestURLParams(**page, elicitation_id="e-1")])
    return note("linked")


server.run()
