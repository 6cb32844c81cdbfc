"""Reads torch's Flight Recorder dumps into the records that the judge takes."""

import json
import math
import os
import pickle
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, BinaryIO, NoReturn

from ncclauto.explain import tracebacks
from ncclauto.explain.snapshot import Call, Group, Rank, Snapshot, State
from ncclauto.explain.wait_graph import ROOTED

WHERE = (
    "torch 2.11 and later write them after a timeout, as ~/.cache/torch/comm_lib_trace_rank_N on "
    "each node; TORCH_FR_DUMP_TEMP_FILE moves them. Older versions need "
    "TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1, and may write to /tmp."
)
# These have the same input on every rank, and a scatter has the same output.
_EQUAL_INPUT = re.compile("reduce|gather|broadcast")
_PEER = re.compile(r"(?:send \d+->|recv \d+<-)(\d+)")


class NotADump(Exception):
    pass


@dataclass
class Dump:
    """All by group. The oldest entries may be gone, and so may all that had finished."""

    rank: int
    members: dict[str, tuple[int, ...]]
    titles: dict[str, str] = field(default_factory=dict)
    begun: dict[str, int] = field(default_factory=dict)  # the last collective's number
    finished: dict[str, int] = field(default_factory=dict)
    went_on: dict[str, int] = field(default_factory=dict)  # the last of gloo's that it got past
    calls: dict[str, tuple[Call, ...]] = field(default_factory=dict)  # those that may be at fault
    wait: Call | None = None  # its first unfinished call. NCCL lets it queue more behind that.
    wait_retired: bool = False  # gloo has retired that call, so it has finished or has timed out
    time: float | None = None  # of its last entry, in seconds since 1970
    written: float = 0.0  # when its file was last changed

    @property
    def world_size(self) -> int:
        """0 if the dump does not list the default group."""
        return len(self.members.get("0", ()))


class _PlainValues(pickle.Unpickler):
    """A pickle can run code only through something that it has imported."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise NotADump(f"it is a pickle that imports {module}.{name}, which no dump does")


def rank_of(path: str) -> int | None:
    found = re.search(r"(\d{1,7})(?:\.[a-z]\w*)*$", os.path.basename(path))
    return int(found[1]) if found else None


def load(stream: BinaryIO, path: str) -> Dump:
    try:
        content = _PlainValues(stream).load()
        entries = content.get("entries", []) if "version" in content else content["entries"]
        groups = content.get("pg_config", {})
        dump = Dump(rank_of(path) or 0, {name: _ranks(g["ranks"]) for name, g in groups.items()})
        _note(dump, entries)
    except NotADump:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise NotADump(f"it is not a whole Flight Recorder dump ({error!r:.200})") from None
    if rank_of(path) is None:
        raise NotADump("a dump's name must end in its rank, as torch names it")
    return dump


@lru_cache(maxsize=256)
def _ranks(text: str) -> tuple[int, ...]:
    """Every dump lists the whole job, so they share one copy."""
    return tuple(map(int, json.loads(text)))


def _note(dump: Dump, entries: list[dict[str, Any]]) -> None:
    waits: dict[str, tuple[int, Call]] = {}  # each group's first, after its place in the dump
    calls: dict[str, dict[int, Call]] = defaultdict(dict)  # the parts of a batch share a number
    for place, entry in enumerate(entries):
        group, title = map(str, entry["process_group"])
        dump.titles[group] = title
        number = int(entry.get("collective_seq_id", entry.get("seq_id", 0)))
        backend, _, operation = str(entry["profiling_name"]).rpartition(":")
        is_gloo, done = backend == "gloo", entry.get("state") == "completed"
        if is_gloo:  # it retires one that timed out like any other, but the rank then stops
            done = bool(entry.get("retired")) and place + 1 < len(entries)
        if done and operation == "coalesced":  # the parts of a batch are never marked themselves
            waits.pop(group, None)
        peer = int(found[1]) if (found := _PEER.fullmatch(operation)) else None
        if peer is None:
            if entry.get("is_p2p"):
                continue
            _count(dump, group, number, operation, is_gloo, done)
            if is_gloo or not done:
                calls[group][number] = _shared(group, number, *_described(entry, operation))
            elif group in waits and waits[group][1].peer is None:
                del waits[group]  # a group's collectives run in order
        if not done and group not in waits:
            waits[group] = place, Call(group, number, *_described(entry, operation), peer)
    dump.calls = {group: tuple(by_number.values()) for group, by_number in calls.items()}
    if waits:
        place, dump.wait = min(waits.values(), key=lambda wait: wait[0])
        is_gloo = str(entries[place]["profiling_name"]).startswith("gloo:")
        dump.wait_retired = is_gloo and bool(entries[place].get("retired"))
    dump.time = max((entry.get("time_created_ns", 0) for entry in entries), default=0) / 1e9 or None


def _count(dump: Dump, group: str, number: int, operation: str, is_gloo: bool, done: bool) -> None:
    """Move the group's counts on to this collective."""
    dump.begun[group] = number
    if is_gloo and done:
        dump.went_on[group] = number
    if not is_gloo and not (done and ROOTED.fullmatch(operation)):
        dump.finished[group] = number if done else dump.finished.get(group, number - 1)


def _described(entry: dict[str, Any], operation: str) -> tuple[str, str]:
    """The operation with its size, and the line of the user's code that called it."""
    side = "output" if operation == "scatter" else "input" if _EQUAL_INPUT.search(operation) else ""
    if sizes := entry.get(f"{side}_sizes"):
        kinds = sorted(set(entry.get(f"{side}_dtypes", ())))
        operation = " ".join([operation, "of", str(sum(map(math.prod, sizes))), *kinds, "values"])
    own = (f for f in entry.get("frames", ()) if tracebacks.is_users(f["filename"]))
    return operation, next((tracebacks.place(f["filename"], f["line"]) for f in own), "")


# Most ranks make the same calls, and share them for as long as one dump's calls fit in here.
_shared = lru_cache(maxsize=65536)(Call)


def snapshot(dumps: dict[int, Dump], unreadable: Collection[int] = ()) -> Snapshot:
    """One job's dumps, by rank, as a record for each rank."""
    groups, passed = _groups(dumps), dict[str, int]()
    for group, number in (item for dump in dumps.values() for item in dump.went_on.items()):
        passed[group] = max(number, passed.get(group, number))
    ranks = [Rank(rank, state=State.UNREADABLE) for rank in unreadable if rank not in dumps]
    for rank, dump in dumps.items():
        # A rank's last call in gloo did not time out if another member got past it.
        wait = dump.wait
        if wait and dump.wait_retired and wait.number <= passed.get(wait.group, -1):
            wait = None
        ranks.append(Rank(rank, groups=groups[rank], wait=wait, recorded=True))
    return Snapshot("dumps", ranks, ended=True)


def _groups(dumps: dict[int, Dump]) -> dict[int, list[Group]]:
    """Each rank's view of every group that it is known to belong to."""
    listed: dict[str, tuple[int, ...]] = {}
    titles: dict[str, str] = {}
    seen: dict[str, set[int]] = defaultdict(set)
    for dump in dumps.values():
        titles |= dump.titles
        for name in dump.titles:
            seen[name].add(dump.rank)
            alone = dump.members.get("") if len(dump.titles) == 1 else None  # as gloo files it
            listed[name] = listed.get(name) or dump.members.get(name) or alone or ()
    if "0" in listed and not listed["0"]:  # the default group has every rank
        seen["0"] = {*dumps}
    views: dict[int, list[Group]] = defaultdict(list)
    for name, members in listed.items():
        title = name if titles[name] in ("", "undefined") else titles[name].removeprefix("mesh_")
        for rank in {*seen[name], *members} & dumps.keys():
            views[rank].append(_view(dumps[rank], name, "" if name == "0" else title, members))
    return views


def _view(dump: Dump, name: str, title: str, members: tuple[int, ...]) -> Group:
    return Group(
        name,
        len(members),
        dump.begun.get(name, -1),
        title=title,
        finished=dump.finished.get(name, -1),
        members=members,
        calls=dump.calls.get(name, ()),
    )
