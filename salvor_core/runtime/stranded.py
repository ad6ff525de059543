"""Resolving a run that waits for a write which no run of this store can settle."""

from __future__ import annotations

from ..context.calls.dedupe import is_stranded
from ..context.mail import Message
from ..journal import WrongState
from ..log import encode_output
from ..specs import Store
from ..values import to_json
from .queries import Reader
from .validation import UNSET, Request, View, resolution
from .views import doubts_of


async def resolution_for(
    store: Store,
    reader: Reader,
    run_id: str,
    output: object,
    performed: bool | None,
    seq: int | None,
) -> Request:
    """`resolution`, for which a wait for a stranded claim counts as a write in doubt too."""
    of_own_write = resolution(output, performed, seq)
    run = await reader.info(run_id)
    waits = (await reader.get(run_id)).waits if run.open_waits else []
    # Before its first step a follow-up waits for its conversation, which only that can settle.
    following = run.after is not None and not run.steps
    holders = {
        wait.id: wait.value["run_id"]
        for wait in waits
        if wait.kind == "claim" and (wait.value.get("stranded") or not following)
    }
    stranded = [wait for wait, holder in holders.items() if await is_stranded(store, holder)]

    def request(view: View) -> list[Message]:
        open_waits = view.state.waits
        choices = [wait for wait in stranded if wait in open_waits and seq in (None, wait)]
        if not choices:
            return of_own_write(view)
        if seq is None:
            choices += [doubt.seq for doubt in doubts_of(view.state, view.executing)]
            choices += [wait.seq for wait in open_waits.values() if wait.payload.get("performed")]
        if len(choices) > 1:
            listed = ", ".join(map(str, sorted(choices)))
            raise WrongState(f"Say which write of run {run_id} to resolve, by seq: {listed}.")
        verdict = {"run_id": holders[choices[0]], "performed": performed is not False}
        if performed is not False:
            verdict["output"] = encode_output(None if output is UNSET else to_json(output))
        return [{"verb": "answer", "wait": choices[0], "input": verdict}]

    return request
