"""Long-lived runs on LangGraph, with SQLite and durability="sync": see long_lived.py."""

import os
import time
from argparse import Namespace
from collections.abc import Sequence
from typing import Annotated, Any, TypedDict

import common
import long_lived
from harness import NO_TELEMETRY
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt
from langgraph_peer import FanoutState, chain_graph, config, prepare

# A turn is two messages, and about 550 tokens. A fifth of the window is left for the reply.
WINDOW_MESSAGES = 2 * (long_lived.WINDOW_TOKENS * 4 // 5 // 550)

done: list[int] = []


def extend(history: list[Any], writes: Sequence[Any]) -> list[Any]:
    """One message to a write: LangGraph turns the dicts in a list into LangChain messages."""
    return [*history, *writes]


def extend_in_window(history: list[Any], writes: Sequence[Any]) -> list[Any]:
    """Drop the older half when the window is full, so that it too loads only what it sends."""
    history = [*history]
    for message in writes:
        history.append(message)
        if len(history) > WINDOW_MESSAGES:
            del history[1 : WINDOW_MESSAGES // 4 * 2 + 1]
    return history


def agent_graph(turns: int, reducer: Any) -> Any:
    class AgentState(TypedDict):
        messages: Annotated[list[Any], DeltaChannel(reducer, snapshot_frequency=1000)]

    def model(state: Any) -> Any:
        last_call = state["messages"][-1].get("tool_call_id")
        return {"messages": long_lived.agent_reply(last_call, turns)}

    def tool(state: Any) -> Any:
        call = state["messages"][-1]["tool_calls"][0]
        if call["name"] == "publish":
            common.check(interrupt(call), "yes")
            done.append(call["args"]["key"])
        return {"messages": common.fake_tool(call)}

    graph = StateGraph(AgentState)
    graph.add_node("model", model).add_node("tool", tool)
    graph.add_edge(START, "model").add_edge("tool", "model")
    return graph.add_conditional_edges(
        "model", lambda state: "tool" if "tool_calls" in state["messages"][-1] else END
    )


def gates_graph(items: int) -> Any:
    def one(item: Any) -> FanoutState:
        common.check(interrupt(item), "yes")
        done.append(item)
        return {"results": [item * 2]}

    graph = StateGraph(FanoutState).add_node("one", one)
    return graph.add_conditional_edges(START, lambda _: [Send("one", i) for i in range(items)])


def compiled(args: Namespace) -> Any:
    if args.shape == "loop":
        return chain_graph(args.n, "sync", gated=True).compile()
    return agent_graph(args.n, extend if args.shape == "agent" else extend_in_window).compile()


def invoke(args: Namespace, app: Any, input: Any) -> Any:
    return app.invoke(input, config(args, 0), durability="sync")


def park(args: Namespace) -> None:
    app = compiled(args)
    first = {"value": common.payload()} if args.shape == "loop" else {"messages": common.prompt()}
    with SqliteSaver.from_conn_string(args.store) as app.checkpointer:
        app.checkpointer.conn.execute("PRAGMA synchronous = OFF")  # Parking is not timed.
        common.check("__interrupt__" in invoke(args, app, first), True)


def resume(args: Namespace) -> None:
    app, (_, durability) = compiled(args), prepare(args)
    start = long_lived.start_clock()
    with SqliteSaver.from_conn_string(args.store) as app.checkpointer:
        result = invoke(args, app, Command(resume="yes"))
        seconds = time.perf_counter() - start
    if args.shape == "loop":
        common.check(result["value"], common.payload(args.n + 1))
    else:
        contents = [message["content"] for message in result["messages"]]
        said: Any = common.expected("agent", args.n + 1)
        if args.shape == "window":
            said = extend_in_window([], said)
        common.check((contents, done), (said, [args.n]))
    long_lived.report("langgraph", args, seconds, durability=durability)


def gates(args: Namespace) -> None:
    timed, times = long_lived.timed_answers(args.n), []
    with SqliteSaver.from_conn_string(args.store) as saver:
        app = gates_graph(args.n).compile(checkpointer=saver)
        result = invoke(args, app, {"results": []})
        waits = [each.id for each in sorted(result["__interrupt__"], key=lambda each: each.value)]
        common.check(len(waits), args.n)
        invoke(args, app, Command(resume=dict.fromkeys(waits[: timed.start], "yes")))
        for index in timed:
            start = time.perf_counter()
            result = invoke(args, app, Command(resume={waits[index]: "yes"}))
            times.append(time.perf_counter() - start)
            common.check((done[-1], len(result["__interrupt__"])), (index, args.n - index - 1))
    common.check(sorted(done), list(range(timed.stop)))
    long_lived.report("langgraph", args, *times)


def main() -> None:
    workloads = {each.__name__: each for each in (park, resume, gates)}
    args = long_lived.parse(__doc__, list(workloads), ("loop", "agent", "window"))
    os.environ.update(NO_TELEMETRY)
    workloads[args.workload](args)


if __name__ == "__main__":
    main()
