"""One module per operation, which builds its IR."""
