from dataclasses import dataclass, replace
from enum import StrEnum


class Verdict(StrEnum):
    BENIGN = "benign"
    SUSPICIOUS = "suspicious"
    MALICIOUS = "malicious"
    UNPROFILED = "unprofiled"  # no baseline for this program
    UNDECIDED = "undecided"  # too little evidence, or too much lost

    @property
    def flagged(self) -> bool:
        return self in (Verdict.SUSPICIOUS, Verdict.MALICIOUS)

    @property
    def judged(self) -> bool:
        return self not in (Verdict.UNPROFILED, Verdict.UNDECIDED)


@dataclass(frozen=True)
class Opinion:
    """What another detector says of a process that the memory detector suspects."""

    detector: str
    model_id: str
    verdict: Verdict
    score: float
    reasons: tuple[str, ...] = ()
    file: str = ""  # where it is about a file
    nats: float = 0.0  # its evidence against the process
    part: float = 0.0  # what that came to in level two, in thresholds

    def about(self, file: str) -> Opinion:
        return replace(self, file=file)
