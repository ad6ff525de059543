import sys
import uuid
from typing import TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph


class State(TypedDict):
    count: int


graph = StateGraph(State).add_node("step", lambda state: {"count": state["count"] + 1})
with SqliteSaver.from_conn_string(sys.argv[1]) as saver:
    app = graph.add_edge(START, "step").compile(checkpointer=saver)
    config = {"configurable": {"thread_id": str(uuid.uuid4())}}
    assert app.invoke({"count": 0}, config, durability="sync") == {"count": 1}
