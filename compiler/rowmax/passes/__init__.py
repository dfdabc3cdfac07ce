"""The passes. Each reads all that it needs from the IR; `pipeline` owns their order."""
