"""What fusion did to a model, and what it nearly did."""

from dataclasses import dataclass, field

RULES = ("sdpa", "mha", "gqa", "rotary", "cos_sin_cache", "skip_norm", "gemm_gemm")


@dataclass(frozen=True)
class NearMiss:
    """A place that looked like a rule's pattern, and why the rule left it alone."""

    rule: str
    node: str
    reason: str

    def __str__(self) -> str:
        return f"{self.rule} at {self.node}: {self.reason}"


@dataclass(frozen=True)
class Report:
    """How often each rule fired, and the near misses. A layer counts for each rule it passed through."""

    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(RULES, 0))
    near_misses: list[NearMiss] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{rule:<14}{count:>4}" for rule, count in self.counts.items()]
        return "\n".join([*lines, *(f"near miss: {miss}" for miss in self.near_misses)])
