"""The one table of signatures that trials and `ncclauto explain` share."""

from ncclauto.diagnosis import job_signatures, transport_signatures
from ncclauto.diagnosis.signature import Match, scan

SIGNATURES = {s.code: s for s in (*transport_signatures.SIGNATURES, *job_signatures.SIGNATURES)}


def most_telling(matches: list[Match]) -> list[Match]:
    """First cause first. Where one line fits several rows, the table's earlier row stands."""
    lines = {match.line: match for match in sorted(matches, key=_row, reverse=True)}
    return sorted(lines.values(), key=lambda match: (match.signature.weight, match.position))


def matches(text: str) -> list[Match]:
    return most_telling(list(scan(text, SIGNATURES.values())))


def _row(match: Match) -> tuple[int, int]:
    return match.signature.weight, list(SIGNATURES).index(match.signature.code)
