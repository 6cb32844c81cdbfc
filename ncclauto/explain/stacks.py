"""Python stacks: reading them from text, and whether one is waiting in communication."""

import linecache
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace

from ncclauto.explain import origins, tracebacks
from ncclauto.explain.origins import Origin
from ncclauto.explain.snapshot import Frame, Rank

_COMMUNICATION = re.compile(
    r"torch/distributed/(?!elastic|run\.py|launch|checkpoint/filesystem)|nn/parallel/distributed\.py"
    r"|(^|/)distributed_c10d\.py|deepspeed/comm/|horovod/"
    r"|(vllm|sglang/srt)/distributed/(?!.*shm_broadcast)"  # an idle server's workers wait in that
)
# Between a call and the code that carries it out.
_PLUMBING = re.compile(r"torch/(_ops|_compile|_dynamo/|_library/|utils/_contextlib|utils/_pytree)")
# These wait for the GPU or for DDP's reductions, and so perhaps for another rank.
_SYNCHRONISING = re.compile(
    r"torch/(autograd/|cuda/|accelerator/|_tensor(_str)?\.py|amp/grad_scaler)"
)
_SYNCHRONISING_LINE = re.compile(
    r"\.(item|cpu|tolist|numpy|synchronize|backward)\(|(work|req|handle|fut)\w*\.wait\("
)
_LAUNCHER = re.compile(r"torch/distributed/(?:elastic|launcher)/|deepspeed/launcher/")
_FRAMEWORK = re.compile(r"-packages/(?!torch/|ncclauto/)")
_WRAPPER = re.compile(r"\w*(?:wrap|inner|decorate)\w*|<\w+>")
_FAULTHANDLER_START = re.compile(
    r"(Stack|(?:Current t|T)hread 0x\w+)[^(\n]*\(most recent call first\):"
)
_FAULTHANDLER_FRAME = re.compile(r'File "([^"]+)", line (\d+) in (\S+)')
_TRACEBACK_FRAME = re.compile(r'File "([^"]+)", line (\d+), in (\S+)')
_PY_SPY_FRAME = re.compile(r"\s(\S+) \(([^()]+\.py):(\d+)\)")
_NAMED_RANK = re.compile(r"(?i)(?<![a-z_-])rank[ =:_-]{0,2}(\d{1,7})\b")


def own_frames(frames: list[Frame]) -> list[Frame]:
    """Those in the user's code."""
    return list(filter(_is_own, frames))


def own_frame(frames: list[Frame]) -> Frame | None:
    """The innermost in the user's code."""
    return next(filter(_is_own, frames), None)


def _is_own(frame: Frame) -> bool:
    """py-spy shortens the standard library's paths, so those are known by their first name."""
    top = frame.file.partition("/")[0].removesuffix(".py")
    return tracebacks.is_users(frame.file) and top not in sys.stdlib_module_names


def communication(frames: list[Frame]) -> str:
    """The call in which the stack communicates, or ""."""
    inner = [frame for frame in frames if not _PLUMBING.search(frame.file)]
    if not inner or not _COMMUNICATION.search(inner[0].file):
        return ""
    if any(frame.function == "init_process_group" for frame in inner):
        return "init_process_group"
    if "c10d" not in inner[0].file:
        return inner[0].function
    public = [f.function for f in inner if "distributed_c10d" in f.file and f.function[0] != "_"]
    return public[-1] if public else "a collective"


def framework_frames(frames: list[Frame]) -> list[Frame]:
    """A few library frames below the user's line, the innermost first.

    Under Trainer or Lightning the user's line is the same for all that a rank may be doing.
    """
    own = own_frame(frames)
    below = frames[: frames.index(own)] if own else []
    in_packages = [frame for frame in below if _FRAMEWORK.search(frame.file)]
    return [frame for frame in in_packages if not _WRAPPER.fullmatch(frame.function)][:3]


def shortened(frames: list[Frame]) -> list[Frame]:
    """Only the frames that the judge reads, since a large job's snapshots go to one node."""
    kept = {*frames[:12], *framework_frames(frames), own_frame(frames), *own_frames(frames)[-6:]}
    kept |= {frame for frame in frames if frame.function == "init_process_group"}
    return list(dict.fromkeys(frame for frame in frames if frame in kept))


def is_launcher(frames: list[Frame]) -> bool:
    return any(_LAUNCHER.search(frame.file) for frame in frames) and not own_frame(frames)


def waits_for_loader(frames: list[Frame]) -> bool:
    return any(frame.function == "_get_data" and "dataloader" in frame.file for frame in frames)


def loading_frames(frames: list[Frame]) -> list[Frame]:
    """Of a loader's worker that is making a batch. A fork also has its parent's outer frames."""
    loop = next((n for n, frame in enumerate(frames) if frame.function == "_worker_loop"), 0)
    is_idle = loop and "multiprocessing/queues" in frames[loop - 1].file
    return [] if is_idle else frames[:loop]


def place_of_wait(frames: list[Frame]) -> object:
    """Equal for ranks that wait in the same call, made from the same line."""
    own, inside = own_frame(frames) or frames[0], framework_frames(frames)
    places = [(os.path.basename(frame.file), frame.line) for frame in (own, *inside)]
    return communication(frames), *places


def is_leaving(frames: list[Frame]) -> bool:
    """A rank that has run out of batches waits here, under NCCL, until the others leave too."""
    return communication(frames) == "destroy_process_group"


def is_point_to_point(frames: list[Frame]) -> bool:
    in_pipeline = any("distributed/pipelining/" in frame.file for frame in frames)
    return in_pipeline or bool(re.search("send|recv", communication(frames)))


def may_wait(rank: Rank) -> bool:
    """Under NCCL a rank waits at its next synchronisation, and not in the collective's call."""
    synchronising = rank.frames and _SYNCHRONISING.search(rank.frames[0].file)
    return rank.at_sync or bool(synchronising and may_have_open_collective(rank))


def may_have_open_collective(rank: Rank) -> bool:
    """Gloo records which collectives have finished. Under NCCL, the last one may always be open."""
    return not rank.groups or any(group.open for group in rank.groups)


def synchronises(source_line: str) -> bool:
    return bool(_SYNCHRONISING_LINE.search(source_line))


def most_telling(threads: list[list[Frame]]) -> list[Frame]:
    """The main thread's, which comes first, unless the user's code runs in another, as in Ray."""
    return next((frames for frames in threads if own_frame(frames)), threads[0] if threads else [])


def of_faulthandler(text: str) -> list[Frame]:
    """The first stack in it."""
    return _faulthandlers_frames("".join(_FAULTHANDLER_START.split(text)[2:3]))


def _faulthandlers_frames(text: str) -> list[Frame]:
    return [Frame(name, file, int(line)) for file, line, name in _FAULTHANDLER_FRAME.findall(text)]


def of_crash(text: str) -> list[Frame]:
    """faulthandler's stack of the thread that crashed, if that was running Python."""
    _, _, below = text.partition("Fatal Python error: ")
    current = re.search(r"(?:Current thread|Stack).*\n((?:.*File \".*\n?)+)", below[:100_000])
    return _faulthandlers_frames(current[1]) if current else []


def of_main_thread(text: str) -> list[Frame]:
    """The last stack that faulthandler printed at a crash, whichever thread had crashed."""
    _, _, below = text.partition("Fatal Python error: ")
    dump = re.split("Fatal Python error: |Extension modules", below[:100_000], maxsplit=1)[0]
    return _faulthandlers_frames(dump.rpartition("(most recent call first)")[2])


def of_py_spy(text: str) -> list[Rank]:
    ranks = []
    before, *parts = re.split(r"(?m)^(.{0,80}?)Process (\d{1,9}): ", text)
    if not parts and (heading := re.search(r'(?m)^ *Thread \w+ \(.*"MainThread"', text)):
        before, parts = text[: heading.start()], ["", "0", text]  # pasted without its first lines
    for prefix, pid, dump in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        # People echo the rank above each dump.
        above = "".join(before.strip().split("\n")[-1:])
        named = _NAMED_RANK.search(f"{prefix} {'' if _PY_SPY_FRAME.search(above) else above}")
        threads = sorted(
            re.split(r"Thread \w+ \(", dump)[1:], key=lambda t: '"MainThread"' not in t
        )
        stacks = [[Frame(f, p, int(n)) for f, p, n in _PY_SPY_FRAME.findall(t)] for t in threads]
        if stacks:
            host = (
                prefix.partition(":")[0].strip() if re.match(r"[a-zA-Z][\w.-]*: ", prefix) else ""
            )
            ranks.append(
                Rank(int(named[1]) if named else None, host, int(pid), frames=most_telling(stacks))
            )
        before = dump
    return ranks


def in_text(text: str, words: str, file: Origin) -> list[Rank]:
    """From pasted dumps, and from the tracebacks of Ctrl-C. `words` are those of the text."""
    ranks = of_py_spy(text) if "MainThread" in words else []
    if "first):" in words and "Fatal Python error" not in text:
        ranks += _of_dumps(text, file)
    if "KeyboardInterrupt" in words:
        ranks += _of_tracebacks(text, file)
    only_one = len(ranks) == 1 and ranks[0].rank is None
    return [replace(ranks[0], rank=file.task)] if only_one else ranks


def _lines_by_rank(text: str, file: Origin, wanted: str) -> Iterator[tuple[int | None, list[str]]]:
    """Each line that holds one of the `wanted` patterns, with the line after it."""
    for found in re.finditer(rf"(?m)^.{{0,200}}?(?:{wanted}).*(?=\n?(.*))", text):
        origin = origins.of_line(found[0], file)
        yield origin.task if origin.rank is None else origin.rank, [found[0], found[1]]


def _of_dumps(text: str, file: Origin) -> list[Rank]:
    """faulthandler prints a process's threads in a row, and the main one last."""
    dumps: list[tuple[int | None, list[list[Frame]]]] = []
    open_dumps: dict[int | None, list[list[Frame]]] = {}
    heading = None
    for rank, (line, _) in _lines_by_rank(text, file, r'call first\):|File "|(?i:rank)'):
        frame, named = _FAULTHANDLER_FRAME.search(line), _NAMED_RANK.search(line)
        if not frame and not _FAULTHANDLER_START.search(line):
            heading = int(named[1]) if named and "File" not in line else heading
            continue
        rank = heading if rank is None else rank
        threads = open_dumps.get(rank)
        if not frame:
            if threads is None or any(f.function == "<module>" for f in threads[-1][-1:]):
                open_dumps[rank] = threads = []
                dumps.append((rank, threads))
            threads.append([])
        elif threads:
            threads[-1].append(Frame(frame[3], frame[1], int(frame[2])))
    return [Rank(rank, frames=most_telling(threads[::-1])) for rank, threads in dumps]


def _of_tracebacks(text: str, file: Origin) -> list[Rank]:
    """A rank that loses its peer first prints that call's frames, and then the outer ones."""
    chains: dict[int, list[list[tuple[Frame, str]]]] = {}
    for rank, (line, following) in _lines_by_rank(text, file, r'Traceback \(most|File "'):
        if rank is None:
            continue
        if not (frame := _TRACEBACK_FRAME.search(line)):
            chains.setdefault(rank, []).append([])
        elif rank in chains:
            chains[rank][-1].insert(0, (Frame(frame[3], frame[1], int(frame[2])), following))
    ranks = []
    for rank, chain in chains.items():
        pairs = [pair for traceback in chain[-2:] for pair in traceback]
        if pairs and not any("elastic" in frame.file.split(os.sep) for frame, _ in pairs[:1]):
            ranks.append(
                Rank(rank, frames=[f for f, _ in pairs], at_sync=synchronises(pairs[0][1]))
            )
    return ranks


def with_stack(rank: Rank, frames: list[Frame]) -> Rank:
    """A call into C has no frame, so only the line's text tells that it is `.item()`.

    This reads the source file, so it is for ranks on this host.
    """
    is_file = frames and os.path.isfile(frames[0].file)
    text = linecache.getline(frames[0].file, frames[0].line) if is_file else ""
    # Sends and receives are not counted, so a wait for one is possible at any time.
    may_be_waiting = may_have_open_collective(rank) or ".wait(" in text
    return replace(rank, frames=frames, at_sync=may_be_waiting and synchronises(text))
