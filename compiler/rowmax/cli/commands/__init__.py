"""One module for each command of `rowmax`. Its docstring is its help."""
