"""The one table of signatures that trials and `ncclauto explain` share."""

from ncclauto.diagnosis import job_signatures, transport_signatures
from ncclauto.diagnosis.signature import Match, Weight, scan

SIGNATURES = {s.code: s for s in (*transport_signatures.SIGNATURES, *job_signatures.SIGNATURES)}


def most_telling(matches: list[Match]) -> list[Match]:
    """First cause first. Where one line fits several rows, the table's earlier row stands."""
    lines = {match.line: match for match in sorted(matches, key=_row, reverse=True)}
    return sorted(lines.values(), key=precedence)


def precedence(match: Match) -> tuple[int, int]:
    """Hints are no events, so where they stand in the log says nothing."""
    weight = match.signature.weight
    return weight, _row(match)[1] if weight == Weight.HINT else match.position


def matches(text: str) -> list[Match]:
    return most_telling(list(scan(text, SIGNATURES.values())))


def _row(match: Match) -> tuple[int, int]:
    return match.signature.weight, [*SIGNATURES, match.signature.code].index(match.signature.code)
