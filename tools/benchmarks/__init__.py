"""The benchmarks behind tools/bench: a harness, and one suite per area."""
