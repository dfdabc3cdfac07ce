"""The fusion rules. Each looks at one node, and rewrites it only when the result is provably the same."""
