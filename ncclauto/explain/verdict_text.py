"""The judge's verdict on stacks and counts, as findings. `dump_text` does the same for dumps."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from ncclauto.explain import stacks, tracebacks
from ncclauto.explain.judge import judge
from ncclauto.explain.snapshot import Frame, Rank, Snapshot, State
from ncclauto.explain.verdict import Outcome, Reason, Straggler, Verdict
from ncclauto.report import Finding, Severity
from ncclauto.text import counted, duration, listing, named_ranks, sentence

_MOST_PLACES = 4
_OTHER_HOSTS = "Run `ncclauto inspect --save DIR` on every host, and then `ncclauto explain DIR`."
_STATES = {
    State.STOPPED: "is stopped (SIGSTOP, or a debugger)",
    State.DISK_WAIT: "is in disk wait",
    State.GONE: "has exited",
    State.SILENT: "does not answer NCCL's RAS, so it is stopped or has just died",
    State.DEAD: "is dead, according to NCCL's RAS",
}


def findings(snapshots: Iterable[Snapshot]) -> list[Finding]:
    """Each job's verdict and notes. The snapshots of one job's hosts are judged together."""
    jobs: dict[str, list[Snapshot]] = defaultdict(list)
    for snapshot in sorted(snapshots, key=lambda snapshot: snapshot.time):
        jobs[snapshot.job].append(snapshot)
    found = []
    for parts in jobs.values():
        verdict = judge(parts)
        own = [Wording(verdict, parts).finding(), *_about_straggler(verdict.straggler)]
        own += dict.fromkeys(note for part in parts for note in part.notes)
        several = len(jobs) > 1 and verdict.ranks
        lead = f"In the job of pid {verdict.ranks[0].pid}: " if several else ""
        found += [replace(finding, message=lead + finding.message) for finding in own]
    return found


class Wording:
    def __init__(self, verdict: Verdict, parts: Sequence[Snapshot]) -> None:
        self.verdict, self.time = verdict, parts[-1].time
        self.ended = all(part.ended for part in parts)
        self.command = next((part.command for part in parts if part.command), "")
        # One look at a job that was cancelled shows much the same as one at a job that hung.
        self.severity: Severity = "error" if verdict.sure else "warning"

    def finding(self) -> Finding:
        describe = {
            Outcome.ADVANCES: self._advances,
            Outcome.WITHIN_PACE: self._within_pace,
            Outcome.IDLE: self._idle,
            Outcome.HELD_UP: self._held_up,
            Outcome.DIVERGED: self._diverged,
            Outcome.UNMATCHED: self._unmatched,
            Outcome.TRANSPORT: self._transport,
            Outcome.UNSEEN: self._unseen,
        }[self.verdict.outcome]
        finding, at_fault = describe(), self.verdict.at_fault
        raised = any(fault.reason is Reason.RAISED for fault in self.verdict.faults)
        return replace(
            finding,
            message=self._which_job() + finding.message,
            hosts=tuple(dict.fromkeys(rank.host for rank in at_fault if rank.host))[:64],
            ranks=tuple(rank.rank for rank in at_fault if rank.rank is not None)[:1024],
            location=next((_location(r, raised) for r in at_fault or self.verdict.waiting), ""),
        )

    def _which_job(self) -> str:
        if not (self.ended and self.time):
            return ""
        name = f"The job `{self.command}`" if self.command else "The last job"
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.time))
        stood = f"had stood still for {duration(self.verdict.stood)}" if self.verdict.stood else ""
        return f"{name} is not running here any more. At {when} it {stood or 'was looked at'}. "

    def _advances(self) -> Finding:
        moved = sum(bool(rank.moved) for rank in self.verdict.ranks)
        how = f"{counted(moved, 'rank')} made progress" if moved else "no rank waits for long"
        return Finding("job-advances", "info", f"The job is not stuck: {how}.", self._look_longer())

    def _within_pace(self) -> Finding:
        message = "No collective began just now, but the job has paused for as long before."
        return Finding("job-advances", "info", message, self._look_longer() or "Look again later.")

    def _look_longer(self) -> str:
        if not self.verdict.straggler or self.verdict.straggler.certain:
            return ""
        return (
            "This look was too short to tell whether one rank slows the job. Look for longer, as "
            "with `ncclauto inspect --seconds 60`."
        )

    def _held_up(self) -> Finding:
        (fault,) = self.verdict.faults
        first, several = fault.ranks[0], len(fault.ranks) > 1
        who = _names(fault.ranks, with_process=True)
        what = f", {_place(first)}" if first.frames else ""
        if first.state is not State.RUNNING:
            what += f": it {_STATES[first.state]}"
        if several and any(rank.frames for rank in fault.ranks):
            what = ": " + self._grouped(fault.ranks, _place)
        parts = [f"{sentence(who)} hold{'' if several else 's'} up the job{what}."]
        if self.ended:
            parts = [f"The others were waiting for {who}{what}."]
        parts += _details(first, fault.reason, "It" if not several else sentence(_names([first])))
        advice = "Find out why it cannot get past that line. NCCL_* variables will not help."
        if not first.frames:
            advice = "Look at that process and its log: `ncclauto inspect` on its host says more."
        elif fault.reason is Reason.RAISED:
            advice = "Fix that exception. The wait in its `finally` or `except` block hides it."
        elif stacks.may_wait(first) and first.blocked:
            advice = "It waits for its GPU, where a kernel or an earlier collective may hang."
        if not self.verdict.sure and self.ended:
            advice = "A healthy job that is cancelled can look the same. If it hung, start there."
        elif not self.verdict.sure:
            parts.append(
                "The job has not been seen to stand still for long, so it may only be slow."
            )
        parts += [f"{self._waits()}."] if self.verdict.waiting else []
        return Finding("rank-stuck", self.severity, " ".join(parts), advice)

    def _diverged(self) -> Finding:
        return Finding(
            "ranks-diverged",
            self.severity,
            f"All ranks wait, but in different calls. {self._waits()}.",
            "Look for a collective under a condition that differs by rank, or for ranks with "
            "fewer batches.",
        )

    def _unmatched(self) -> Finding:
        message = f"{self._waits()}. No rank is in the matching call, so they wait for each other."
        advice = "Let one side receive first, or use `batch_isend_irecv`."
        return Finding("ranks-diverged", self.severity, message, advice)

    def _transport(self) -> Finding:
        message = f"{self._waits()}, and none is behind. So the transport is the suspect."
        advice = (
            f"Search for settings that work. Run: ncclauto probe -- {self.command or 'COMMAND'}"
        )
        return Finding("transport-stuck", self.severity, message, advice)

    def _unseen(self) -> Finding:
        who = named_ranks(self.verdict.unseen) if self.verdict.unseen else "the other ranks"
        message = f"{self._waits()}. Nothing is known of {who}."
        return Finding("ranks-waiting", self.severity, message, _OTHER_HOSTS)

    def _idle(self) -> Finding:
        ranks = self.verdict.ranks
        if not any(rank.frames for rank in ranks):
            if self.ended:
                return Finding("no-job", "info", "No job is running, and the last left no stacks.")
            message = "No rank is known to be behind. The job may be idle, or hung inside NCCL."
            return Finding("no-verdict", "info", message, "The ranks' stacks would tell.")
        verb = "was" if self.ended else "is"
        message = f"No rank {verb} waiting in communication: {self._grouped(ranks, _place)}."
        still = self.verdict.sure and all(rank.same_stack for rank in ranks)
        advice = _OTHER_HOSTS if self.verdict.unseen else "If that lasts, look at those lines."
        return Finding("no-verdict", "warning" if still else "info", message, advice)

    def _waits(self) -> str:
        """As in "Ranks 0, 1 wait in all_reduce (group dp) at train.py:20"."""
        verb = "waited" if self.ended else "wait"
        return sentence(self._grouped(self.verdict.waiting, self._wait_of, verb))

    def _grouped(self, ranks: list[Rank], place_of: Callable[[Rank], str], verb: str = "") -> str:
        """Ranks with the same place are named together, and the rarest places come first."""
        alike: dict[str, list[Rank]] = defaultdict(list)
        for rank in ranks:
            alike[place_of(rank)].append(rank)
        parts = []
        for place, each in sorted(alike.items(), key=lambda item: len(item[1]))[:_MOST_PLACES]:
            one = len(each) == 1 and (each[0].pid or each[0].frames or each[0].rank is not None)
            words = (_names(each), "waits" if verb == "wait" and one else verb, place)
            parts.append(" ".join(filter(None, words)))
        if len(alike) > _MOST_PLACES:
            parts.append(f"others at {len(alike) - _MOST_PLACES} more places")
        return "; ".join(parts)

    def _wait_of(self, rank: Rank) -> str:
        group = self.verdict.waits_in.get(id(rank))
        call = stacks.communication(rank.frames) or (group.operation if group else "")
        call = call or ("NCCL's start-up" if rank.starting else "")
        call = call or next((f.function for f in rank.frames if f.function == "backward"), "")
        own, inside = stacks.own_frame(rank.frames), stacks.framework_frames(rank.frames)[:1]
        words = (
            f"in {call}" if call else "",
            f"(group {group.title})" if group and group.title else "",
            f"at {_line(own)}" if own else "",
            f"({_in(inside[0])})" if inside else "",
        )
        return " ".join(filter(None, words)) or "for it"


def _details(rank: Rank, reason: Reason, subject: str) -> Iterator[str]:
    """What else explains why this rank does not come."""
    if reason is Reason.RAISED:
        where = f" at {_line(rank.raised_at)}" if rank.raised_at else ""
        yield f'{subject} raised "{rank.exception}"{where}, and waits while it handles that.'
    elif rank.worker_frames:
        frame = stacks.own_frame(rank.worker_frames) or rank.worker_frames[0]
        worker = f"whose worker (pid {rank.worker_pid}) is {_in(frame)}"
        yield f"{subject} waits for its data loader, {worker}."
    elif inside := stacks.framework_frames(rank.frames):
        callers = (f", called from {frame.function} at {_line(frame)}" for frame in inside[1:])
        yield f"Below that line it is {_in(inside[0])}{''.join(callers)}."
    if rank.holds_gil:
        yield f"{subject} holds Python's global interpreter lock (GIL)."
    if not rank.has_group:
        yield f"{subject} has not reached init_process_group."


def _about_straggler(straggler: Straggler | None) -> Iterator[Finding]:
    if not straggler or not straggler.certain:
        return
    rank, place = straggler.rank, straggler.place
    message = f"Rank {rank.rank} ({rank.host}) slows the job: the others waited for it "
    message += f"{straggler.share:.0%} of the time."
    message += f" It spent that time {_in(place)}." if place else ""
    advice = "Look at what differs there: its data, its loader, garbage collection, or busy cores."
    location = _line(place) if place else ""
    yield Finding(
        "rank-slow", "warning", message, advice, (rank.host,), (rank.rank or 0,), location
    )


def _location(rank: Rank, exception_is_the_cause: bool) -> str:
    """The line that the user must look at."""
    frame = rank.raised_at if exception_is_the_cause else None
    frame = frame or stacks.own_frame(rank.worker_frames) or stacks.own_frame(rank.frames)
    return _line(frame) if frame else ""


def _line(frame: Frame) -> str:
    return tracebacks.place(frame.file, frame.line)


def _in(frame: Frame) -> str:
    return f"in {frame.function} at {_line(frame)}"


def _place(rank: Rank) -> str:
    if frame := stacks.own_frame(rank.frames) or next(iter(rank.frames), None):
        return _in(frame)
    return _STATES.get(rank.state, "at an unknown line")


def _names(ranks: list[Rank], with_process: bool = False) -> str:
    first, several = ranks[0], len(ranks) > 1
    if any(rank.rank is None for rank in ranks):
        if all(rank.pid for rank in ranks):
            return listing(f"process {r.pid}" + (f" on {r.host}" if r.host else "") for r in ranks)
        return "1 process" if first.frames and not several else "the other ranks"
    where = [*dict.fromkeys(rank.host for rank in ranks if rank.host)]
    where += [f"pid {first.pid}"] if first.pid and not several else []
    names = named_ranks(rank.rank or 0 for rank in ranks)
    return f"{names} ({listing(where)})" if with_process and where else names
