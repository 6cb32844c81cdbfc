"""`ncclauto explain`: the first cause in a failed job's log, read as a stream."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

from ncclauto.diagnosis.signature import Match, Signature, Weight, scan
from ncclauto.diagnosis.signatures import SIGNATURES, most_telling, precedence
from ncclauto.report import Finding, Severity

_CHUNK = 1 << 20
_OVERLAP = 2048
_ESCAPES = re.compile(r"(?:\x1b|\^\[|\\x1b|\\033|\\u001b|#033)\[[0-9;?]*[A-Za-z]")
_NOT_TRANSPORT = "This is not a transport problem, so NCCL_* variables will not help."

# Rows that make sense only in a whole job's log.
_EXCEPTION = Signature(
    "python-exception",
    (),
    "The script raised an exception of its own.",
    "Mend that error; the other ranks' complaints follow from it.",
    kind="elsewhere",
)
# The last line of a traceback. Those of distributed code and of launchers are consequences.
_RAISED = re.compile(
    r"(?<![\w.(])(?:\w+\.)*[A-Z]\w*(?:Error|Exception|Interrupt)(?::[^\n]*)?\r?$", re.M
)
_CONSEQUENCE = re.compile(
    r"(?i)nccl|gloo|c10d|ChildFailed|SignalException|ProcessExited|ProcessRaised|CalledProcess"
    r"|Dist\w*Error|Rendezvous|BrokenPipe|\bsignal\b"
)
_FAILED = Signature(
    "unknown",
    (
        r"return code = -?[1-9]",
        r"exitcode ?: ?-?[1-9]",
        r"Exited with exit code [1-9]",
        "ChildFailedError",
        r"Traceback \(most recent call last\)",
        "terminate called",
        "non-zero exit code",
    ),
    "The job failed, and nothing in this log shows why.",
    "Rerun with NCCL_DEBUG=INFO and pass every rank's log, or run `ncclauto probe` on its nodes.",
    weight=Weight.ECHO,
)
_WARNED = Signature(
    "unknown-warning",
    (r"NCCL WARN (?!lib wrapper not init|NET/IB : \S+ (?:Got non-fatal|GID table))",),
    "NCCL printed a warning that ncclauto does not know.",
    "If the job failed, run `ncclauto probe` on its nodes.",
    weight=Weight.HINT,
)
_EXITED = Signature(
    "exit-before-start",
    (r"exits successfully",),
    "The ranks exited with status 0 before any sign of distributed start-up.",
    "Run the script alone with `python`: it returns early (an unmet `__main__` guard, `--help`, a "
    "call to exit). If it does not, run `ncclauto probe`.",
    kind="elsewhere",
)
_STARTED = Signature(
    "started",
    (
        "Initializing TorchBackend",
        "init_distributed",
        "Init COMPLETE",
        "NCCL version",
        r"Gloo\] Rank",
    ),
    "",
    "",
)
_TRAINED = Signature(
    "trained",
    (
        r"""loss['"]?\s?[=: ]\s*\d""",
        r"Loss\s?[=: ]\s*\d",
        r"it/s\b",
        r"s/it\b",
        r"step[=:]? ?\d+\b(?!['\"])",
        r"Epoch \d",
    ),
    "",
    "",
)


_PLUGIN = Signature("plugin", (r"Plugin Path ?:", "Loaded net plugin"), "", "")
_NO_PLUGIN = Signature(
    "no-plugin", (r"NET/Plugin ?: (?:Could not find: libnccl-net\.so|No plugin found)",), "", ""
)
_MARKS = (_TRAINED, _STARTED, _EXITED, _FAILED, _PLUGIN, _NO_PLUGIN)


def explain(stream: BinaryIO) -> list[Finding]:
    """The first finding is the cause. Without an error among them, no failure was seen."""
    found = _read(stream)
    trained, started, exited, failed, plugin, no_plugin = (found.pop(s.code, None) for s in _MARKS)
    if plugin and no_plugin and not trained:
        mixed = replace(SIGNATURES["networks-differ"], weight=Weight.SYMPTOM)
        found[mixed.code] = replace(no_plugin, signature=mixed)
    matches = most_telling([m for m in found.values() if m.signature.code in SIGNATURES])
    matches += [found[s.code] for s in (_EXCEPTION, _WARNED) if s.code in found]
    if trained:  # NCCL went on after these, so they were harmless
        matches = [
            replace(m, signature=replace(m.signature, weight=Weight.HINT))
            if m.signature.kind == "transport"
            and m.position < trained.position
            and "NCCL WARN" in m.line
            else m
            for m in matches
        ]
    # Where a known cause is in the log, an exception that names it is that same cause.
    matches = [
        match
        for match in sorted(matches, key=precedence)
        if match.signature not in (_EXCEPTION, _WARNED)
        or not any(other is not match and _same_line(match, other) for other in matches)
    ]
    causes = [match for match in matches if match.signature.weight < Weight.HINT]
    hints = [match for match in matches if match.signature.weight == Weight.HINT]
    if not causes and (unexplained := failed or (None if trained or started else exited)):
        causes = [unexplained]
    if not causes:
        return [_finding(match, "info") for match in hints[:3]] or [
            Finding(
                "no-failure",
                "info",
                "This log shows no failure that ncclauto knows.",
                "If the job hung without a word, run `ncclauto probe` on its nodes.",
            )
        ]
    first = _finding(causes[0], "error")
    if (
        trained
        and trained.position < causes[0].position
        and causes[0].signature.kind == "transport"
    ):
        first = replace(
            first, message=f"{first.message} Training had begun, so start-up was not the problem."
        )
    later = [m for m in causes[1:] if m.signature.weight < Weight.ABORT]
    vague = causes[0].signature.weight > Weight.CAUSE
    return [
        first,
        *(_finding(m, "info") for m in later[:2]),
        *(_finding(m, "warning") for m in hints[:2] if vague),
    ]


def _same_line(one: Match, other: Match) -> bool:
    return one.line[-80:] in other.line or other.line[-80:] in one.line


def _finding(match: Match, severity: Severity) -> Finding:
    signature = match.signature
    note = "" if signature.kind == "transport" else f" {_NOT_TRANSPORT}"
    message = f'{signature.meaning}{note} The log says: "{match.line}"'
    return Finding(signature.code, severity, message, signature.advice)


def _read(stream: BinaryIO) -> dict[str, Match]:
    wanted = {s.code: s for s in (*SIGNATURES.values(), _WARNED, *_MARKS)}
    found: dict[str, Match] = {}
    in_traceback = False
    for offset, text in _windows(stream):
        for match in scan(text, [s for code, s in wanted.items() if code not in found]):
            found[match.signature.code] = replace(match, position=offset + match.position)
        start = 0 if in_traceback else text.find("Traceback (most recent call last)")
        if start >= 0 and _EXCEPTION.code not in found:
            in_traceback = True
            for line in re.finditer(r"Error|Exception|Interrupt", text[start:]):
                at = start + line.start()
                raised = _RAISED.search(text, max(at - 100, start), at + 400)
                if raised and raised.start() <= at and not _CONSEQUENCE.search(raised[0]):
                    found[_EXCEPTION.code] = Match(
                        _EXCEPTION, offset + raised.start(), raised[0].strip()
                    )
                    break
    return found


def _windows(stream: BinaryIO) -> Iterator[tuple[int, str]]:
    """Pieces of clean text that end at a line's end, or overlap where a line is endless."""
    data = stream.read(_CHUNK)
    decoder = codecs.getincrementaldecoder(_encoding(data))(errors="replace")
    offset, rest = 0, ""
    while data:
        text = rest + decoder.decode(data)
        data = stream.read(_CHUNK)
        end = text.rfind("\n") + 1 if data else len(text)
        whole = len(text) - end < _CHUNK // 2
        text, rest = (text[:end], text[end:]) if whole else (text, text[-_OVERLAP:])
        yield offset, _ESCAPES.sub("", text.replace("\0", "")).replace("\r", "\n")
        offset += len(text)


def _encoding(start: bytes) -> str:
    """UTF-16 without a mark needs no name: dropping its NULs leaves the ASCII that we look for."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
