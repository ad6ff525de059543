"""What a run executes: an agent, a graph or a flow, with its code found."""
