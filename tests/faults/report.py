"""What a run of the fault harness found."""

import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.faults.checker import Violation
from tests.faults.history import Answer, Status, is_decision

_EXAMPLES = 3


@dataclass
class Report:
    seconds: float = 0.0
    keys: int = 0
    lost_keys: int = 0
    # The callers' operations. Those that end each key after the faults are not counted.
    answers: Counter[Status] = field(default_factory=Counter)
    grants_in_doubt: int = 0
    # For each kind of fault, the seconds from each of its ends until every server served.
    recoveries: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    violations: list[Violation] = field(default_factory=list)
    # What went wrong outside the history, such as a server that crashed.
    problems: list[str] = field(default_factory=list)

    @property
    def faults(self) -> int:
        return sum(map(len, self.recoveries.values()))

    @property
    def decided(self) -> int:
        return sum(n for status, n in self.answers.items() if is_decision(Answer(status)))

    def __str__(self) -> str:
        lines = [f"{'fault':32}{'times':>6}{'back in, median':>18}{'worst':>9}"]
        for name, times in sorted(self.recoveries.items()):
            median, worst = statistics.median(times), max(times)
            lines.append(f"{name:32}{len(times):6}{median:16.2f} s{worst:7.2f} s")
        lines += ["", ", ".join(f"{n:,} {status}" for status, n in self.answers.most_common()), ""]
        for violation in self.violations[:_EXAMPLES]:
            lines += [f"{violation.rule} is broken:", *(f"  {op}" for op in violation.evidence)]
        broken = Counter(violation.rule for violation in self.violations)
        lines += [f"{rule} is broken on {n:,} keys" for rule, n in broken.most_common()]
        if self.lost_keys:
            lines.append(f"{self.lost_keys:,} keys were in use while a store lost its writes")
        lines += self.problems
        lines.append(
            f"{self.decided:,} operations decided, of {self.answers.total():,} sent, on"
            f" {self.keys:,} keys in {self.seconds:.0f} s, with {self.grants_in_doubt:,} grants"
            f" in doubt and {self.faults} faults: {len(self.violations):,} violations"
        )
        return "\n".join(lines)
