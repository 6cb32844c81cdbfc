"""The judge's rule for ranks whose calls were all recorded, as in Flight Recorder dumps.

It follows each rank's first unfinished call, across groups and through sends and receives, to the
ranks that wait for nobody. The time that it takes is linear in the size of the dumps.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ncclauto.explain.snapshot import Call, Group, Rank
from ncclauto.explain.verdict import Fault, Outcome, Reason, Verdict

# One member can finish these before all have come.
ROOTED = re.compile("broadcast|reduce|gather(?:_single)?|scatter")


class _Members:
    """One process group, as all its members saw it."""

    def __init__(self, key: str, views: list[tuple[Rank, Group]]) -> None:
        self.key, self.views, self.listed = key, views, views[0][1].members
        self.waiting = [(r, r.wait) for r, _ in views if r.wait and r.wait.group == key]
        self.finished = max(view.finished for _, view in views)  # by any member
        self.begun = min(view.count for _, view in views)  # by all

    def is_open(self, call: Call) -> bool:
        return call.peer is not None or call.number > self.finished

    def in_call(self, call: Call) -> list[Rank]:
        return [rank for rank, own in self.waiting if own.number == call.number]

    def stalled(self) -> Iterator[tuple[int | None, Call]]:
        """Those that stand in a collective which all have begun, and another has finished."""
        for rank, call in self.waiting:
            behind = call.peer is None and call.number <= min(self.finished, self.begun)
            if behind and not ROOTED.fullmatch(call.what.partition(" ")[0]):
                yield rank.rank, call

    def awaited(self, missing: set[int]) -> Iterator[tuple[int, Call]]:
        """Each member that another waits for, with the call in which that one waits."""
        for _, call in self.waiting:
            if call.peer is not None and call.peer < len(self.listed):
                yield self.listed[call.peer], call
        collectives = (c for _, c in self.waiting if c.peer is None and self.is_open(c))
        if not (last := max(collectives, key=lambda call: call.number, default=None)):
            return
        late = [rank.rank or 0 for rank, view in self.views if _is_late(rank, view, last)]
        # Gloo does not list a group's members. Where all known ones came, another is wanted.
        unseen = [r for r in self.listed if r in missing] if self.listed or late else missing
        yield from ((rank, last) for rank in (*late, *unseen))

    def mismatch(self) -> Iterator[Fault]:
        """The first collective for which the members made different calls."""
        made: dict[int, set[str]] = defaultdict(set)
        for call in (call for _, view in self.views for call in view.calls):
            made[call.number].add(call.what)
        differing = [n for n, kinds in made.items() if n > self.finished and len(kinds) > 1]
        if not differing:
            return
        first = min(differing)
        entered = [(r, c) for r, view in self.views for c in view.calls if c.number == first]
        usual = _commonest(call for _, call in entered)
        odd = [(rank, call) for rank, call in entered if call.what != usual.what]
        others = [rank for rank, call in entered if call.what == usual.what]
        ranks, call = [rank for rank, _ in odd], _commonest(call for _, call in odd)
        yield Fault(Reason.OTHER_CALL, ranks, call, others, usual, 2 * len(odd) < len(entered))


def follow(ranks: list[Rank]) -> Verdict:
    recorded = {rank.rank or 0: rank for rank in ranks if rank.recorded}
    views: dict[str, list[tuple[Rank, Group]]] = defaultdict(list)
    for rank in recorded.values():
        for view in rank.groups:
            views[view.key].append((rank, view))
    groups = [_Members(key, views[key]) for key in sorted(views)]
    everyone = {*range(max(recorded))}.union(*(group.listed for group in groups))
    missing = everyone - {rank.rank for rank in ranks}
    # Where half are missing, their hosts' files were probably not collected.
    suspects = missing if len(missing) < max(len(recorded), 2) else set()
    groups = [group for group in groups if group.waiting]
    if faults := [*(f for g in groups for f in g.mismatch()), *_roots(groups, recorded, suspects)]:
        mismatched = faults[0].reason is Reason.OTHER_CALL
        return Verdict(Outcome.DIVERGED if mismatched else Outcome.HELD_UP, ranks, faults)
    unseen = sorted(missing | {rank.rank or 0 for rank in ranks if not rank.recorded})
    return replace(_without_a_root(groups, unseen), ranks=ranks)


def _roots(groups: list[_Members], recorded: dict[int, Rank], suspects: set[int]) -> list[Fault]:
    """The ranks that others wait for, and that wait for nobody themselves."""
    stalled = {rank: (group, call) for group in groups for rank, call in group.stalled()}
    awaited = {rank: (group, call) for group in groups for rank, call in group.awaited(suspects)}
    roots: dict[tuple[Reason, _Members, Call], list[Rank]] = defaultdict(list)
    for number, place in sorted(awaited.items()):
        if number in stalled:
            roots[(Reason.DID_NOT_FINISH, *stalled[number])].append(recorded[number])
        elif number in recorded and not recorded[number].wait:
            roots[(Reason.NEVER_ENTERED, *place)].append(recorded[number])
        elif number in suspects:
            roots[(Reason.LEFT_NO_DUMP, *place)].append(Rank(number))
    return [
        Fault(reason, ranks, call, group.in_call(call), call)
        for (reason, group, call), ranks in roots.items()
    ]


def _without_a_root(groups: list[_Members], unseen: list[int]) -> Verdict:
    groups = [group for group in groups if any(group.is_open(call) for _, call in group.waiting)]
    waiting = [rank for group in groups for rank, _ in group.waiting]
    in_collectives = all(group.waiting[0][1].peer is None for group in groups)
    if not groups:
        outcome = Outcome.IDLE
    elif unseen:
        outcome = Outcome.UNSEEN
    # If one group is complete in its collective, the others only queue behind that.
    elif in_collectives and groups[1:] and all(any(group.awaited(set())) for group in groups):
        outcome = Outcome.DEADLOCK
    else:
        outcome = Outcome.TRANSPORT
    return Verdict(outcome, [], waiting=waiting, unseen=unseen)


def _is_late(rank: Rank, view: Group, call: Call) -> bool:
    """It has not begun the call, or has only queued it behind another."""
    elsewhere = rank.wait and (rank.wait.group, rank.wait.number) != (call.group, call.number)
    return view.count < call.number or bool(elsewhere)


def _commonest(calls: Iterable[Call]) -> Call:
    calls = list(calls)
    counts = Counter(call.what for call in calls)
    return max(calls, key=lambda call: counts[call.what])
