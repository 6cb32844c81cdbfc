"""One rank of one trial: the stages, the values, and their check."""

import array
import contextlib
import ctypes
import importlib
import json
import os
import signal
import time
from collections.abc import Callable
from typing import Any, Protocol

ENGINES = {"native": "ncclauto.trial.native", "torch": "ncclauto.trial.torch_engine"}
MIB = 1 << 20
SIZES = {"8 B": 8, "1 MiB": MIB, "16 MiB": 16 * MIB}
LARGEST = max(SIZES.values())
BUFFER = LARGEST
# Values repeat with a prime period, so a chunk that lands in the wrong place shows.
_PERIOD = 1021
_TILES = 64

Share = Callable[[Callable[[], str]], str]


class Engine(Protocol):
    """Collectives on one buffer of `BUFFER` bytes, as 32-bit integers."""

    def open_device(self) -> None: ...

    def connect(self, share: Share) -> None:
        """`share(make)` calls `make` on rank 0 and returns its result on every rank."""

    def write(self, offset: int, data: bytes) -> None: ...

    def read(self, offset: int, size: int) -> bytes: ...

    def wait(self) -> None: ...

    def all_reduce(self, size: int) -> None: ...

    def exchange(self, size: int, to: int, source: int) -> None:
        """Send the first `size` bytes to `to`, and put what `source` sends after them."""


class _WrongResult(Exception):
    pass


def main(task: dict[str, Any], events: int, seeds: int) -> None:
    def emit(**event: object) -> None:
        os.write(events, json.dumps(event).encode() + b"\n")

    def share(make: Callable[[], str]) -> str:
        if task["rank"] == 0:
            seed = make()
            emit(seed=seed)
            return seed
        emit(stage="wait")
        seed = os.read(seeds, 4096).decode().strip()
        emit(stage="connect")
        return seed

    handler = _report_crashes(emit)
    for name, value in task["env"].items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    try:
        if "ask" in task:
            emit(done=importlib.import_module("ncclauto.trial.survey").ask(task))
        else:
            engine = importlib.import_module(ENGINES[task["engine"]]).Engine(task)
            emit(done=_trial(engine, task["rank"], task["world"], share, emit))
    except _WrongResult as error:
        emit(wrong=str(error))
    except Exception as error:
        emit(error=(str(error).strip() or type(error).__name__)[:3000])
    # Stay until killed: peers may still need our proxy, and our exit would add their errors.
    while handler:
        signal.pause()


def _trial(engine: Engine, rank: int, world: int, share: Share, emit: Callable[..., None]) -> float:
    """Returns how long the largest all-reduce took."""
    emit(stage="device")
    engine.open_device()
    emit(stage="connect")
    engine.connect(share)
    seconds = 0.0
    for step, (label, size) in enumerate(SIZES.items()):
        emit(stage=f"the {label} all-reduce")
        _fill(engine, size, _values(step, range(rank, rank + 1)))
        engine.wait()
        start = time.perf_counter()
        engine.all_reduce(size)
        engine.wait()
        seconds = time.perf_counter() - start
        _compare(engine, 0, size, _values(step, range(world)))
    if world > 1:
        emit(stage="send/receive")
        source = (rank - 1) % world
        _fill(engine, MIB, _values(len(SIZES), range(rank, rank + 1)))
        engine.exchange(MIB, (rank + 1) % world, source)
        engine.wait()
        _compare(engine, MIB, MIB, _values(len(SIZES), range(source, source + 1)))
    return seconds


def _values(step: int, ranks: range) -> bytes:
    """A block of the sum over `ranks` of what each contributes in this step."""
    count, weight = len(ranks), sum(ranks) + len(ranks)
    period = [
        (count * ((at + step + 1) * 40503 % 65521) + weight * (at % 7 + 1)) % 2**32
        for at in range(_PERIOD)
    ]
    return array.array("I", period).tobytes() * _TILES


def _fill(engine: Engine, size: int, block: bytes) -> None:
    for offset in range(0, size, len(block)):
        engine.write(offset, block[: size - offset])


def _compare(engine: Engine, start: int, size: int, block: bytes) -> None:
    for offset in range(0, size, len(block)):
        expected = block[: size - offset]
        got = engine.read(start + offset, len(expected))
        if got != expected:
            at = next(i for i, (a, b) in enumerate(zip(got, expected, strict=True)) if a != b)
            raise _WrongResult(f"wrong value at byte {offset + at}")


def _report_crashes(emit: Callable[..., None]) -> object:
    """On a fatal signal, send a backtrace and stand still. Returns what must be kept alive.

    A segfault leaves no log line, and NCCL's last line can point the wrong way, so the libraries
    on the stack are the evidence. The helper looks them up while we are still here.
    """
    libc = ctypes.CDLL(None)
    frames = (ctypes.c_void_p * 64)()

    def backtrace() -> list[int]:
        with contextlib.suppress(AttributeError):  # musl has none
            return [address or 0 for address in frames[: libc.backtrace(frames, len(frames))]]
        return []

    def crashed(number: int) -> None:
        emit(crash=number, frames=backtrace())
        while True:
            libc.pause()

    backtrace()  # the first call loads libgcc, which a signal handler must not do
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(crashed)
    # Not SIGABRT: glibc raises it with the allocator locked, and a handler in Python would hang.
    for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE):
        libc.signal(int(number), handler)
    return handler
