"""The tuned CPU lowerings of the operations beside attention."""
