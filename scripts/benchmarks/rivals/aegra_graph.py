"""The least graph that answers a message, for Aegra to serve."""

from langgraph.graph import MessagesState, StateGraph


async def echo(state: MessagesState) -> dict[str, object]:
    return {"messages": [("assistant", "echo: " + state["messages"][-1].text)]}


graph = StateGraph(MessagesState).add_node(echo).set_entry_point("echo").compile()
