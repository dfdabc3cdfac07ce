"""The command-line tools, `rowmax` and `rowmax-opt`."""
