"""The participant's side of a trial: it commands a helper, and holds every deadline."""

import contextlib
import json
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ncclauto.report import Result

Tick = Callable[[], object]

_BOOT = (
    "import sys; engine, fd, *path = sys.argv[1:]; sys.path[:] = [*path, *sys.path[1:]];"
    "from ncclauto.trial.helper import main; main(engine, int(fd))"
)
_IMPORT_DEADLINE = 600.0  # torch from a cold network file system takes minutes
_LOG_LIMIT = 2 << 20


@dataclass
class Worker:
    """What is known so far about one worker."""

    id: int
    stage: str = "start"
    since: float = field(default_factory=time.monotonic)
    strain: float = 0.0  # the largest share of a deadline that a finished stage took
    result: Result | None = None
    detail: str = ""
    answer: Any = None
    seed: str | None = None
    frames: list[str] = field(default_factory=list)
    exit_status: int | None = None
    log: str = ""

    def end(self, result: Result, detail: str = "") -> None:
        # A crash in a background thread can follow the worker's own "done".
        if self.result in (None, "pass"):
            self.result, self.detail = result, detail

    def died(self, status: int) -> None:
        self.exit_status = status
        if status < 0:
            self.end("crash", _signal_name(-status))
        else:
            self.end("error", f"exited with status {status}")

    def add_log(self, text: str) -> None:
        self.log += text
        if len(self.log) > 2 * _LOG_LIMIT:
            self.log = f"{self.log[: _LOG_LIMIT // 2]}\n[cut]\n{self.log[-_LOG_LIMIT // 2 :]}"


class Runner:
    """Owns one helper process. `tick` is called during every wait, and may raise."""

    def __init__(self, engine: str, environ: Mapping[str, str]) -> None:
        self.channel, theirs = socket.socketpair()
        package = str(Path(__file__).parents[2])
        flags = ["-S"] * (engine == "native")  # only torch may need what .pth files set up
        with theirs:
            arguments = (engine, str(theirs.fileno()), *map(str, sys.path), package)
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOT, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={"OPENBLAS_NUM_THREADS": "1", **environ},  # no thread pool before a fork
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                bufsize=0,
            )
        self.itself = Worker(-1)
        self.ready = False
        self.workers: dict[int, Worker] = {}
        self.deadline: Callable[[Worker], float] = lambda _: _IMPORT_DEADLINE
        self._partial = b""
        self._stuck: list[int] | None = None

    @property
    def broken(self) -> bool:
        return self.itself.result is not None

    def wait_ready(self, tick: Tick) -> None:
        while not (self.ready or self.broken):
            self._receive()
            tick()
            if time.monotonic() > self.itself.since + _IMPORT_DEADLINE and not self.ready:
                self.itself.end("hang", f"no progress for {_IMPORT_DEADLINE:g} s")

    def start(self, tasks: list[dict[str, Any]], deadline: Callable[[Worker], float]) -> None:
        self.workers = {task["id"]: Worker(task["id"]) for task in tasks}
        self.deadline = deadline
        self._send(start=tasks)

    def share(self, seed: str) -> None:
        self._send(seed=seed)

    def poll(self) -> list[Worker]:
        """Take in what has happened, waiting a few milliseconds at most."""
        self._receive()
        for worker in [worker for worker in self.workers.values() if worker.result is None]:
            if self.itself.result:
                worker.add_log(self.itself.log)
                worker.end(self.itself.result, self.itself.detail)
            elif time.monotonic() > worker.since + self.deadline(worker):
                worker.end("hang", f"no progress for {self.deadline(worker):g} s")
        return list(self.workers.values())

    def stop(self, wait: float, tick: Tick) -> list[int]:
        """Kill the workers and collect their last lines. Returns the pids that would not die."""
        self._stuck = None
        self._send(stop=wait)
        limit = time.monotonic() + wait + 5
        while self._stuck is None and not self.broken:
            self._receive(stopping=True)
            tick()
            if time.monotonic() > limit:
                return [self.process.pid]
        return self._stuck or []

    def close(self) -> None:
        """The helper cleans up and exits when its channel closes."""
        self.channel.close()
        if not self.ready:
            self.process.kill()
        for _ in range(2):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(8)
            self.process.kill()
        if self.process.stdout:
            self.process.stdout.close()

    def _send(self, **order: object) -> None:
        with contextlib.suppress(OSError):  # `_receive` will find the helper dead
            self.channel.sendall(json.dumps(order).encode() + b"\n", socket.MSG_NOSIGNAL)

    def _receive(self, stopping: bool = False) -> None:
        if self.broken:
            return
        output = self.process.stdout
        assert output is not None
        poller = select.poll()  # select() fails in a process with many open files
        for source in (self.channel, output):
            poller.register(source, select.POLLIN)
        ready = dict(poller.poll(5))
        if output.fileno() in ready and (text := output.read(1 << 16)):
            self.itself.add_log(text.decode(errors="replace"))
            return
        if self.channel.fileno() not in ready:
            return
        try:
            data = self.channel.recv(1 << 20)
        except ConnectionError:
            data = b""
        if not data:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(2)
            self.itself.died(self.process.poll() or 0)
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            self._take(json.loads(line), stopping)

    def _take(self, event: dict[str, Any], stopping: bool) -> None:
        self.ready = True
        if "stopped" in event:
            self._stuck = event["stuck"]
        if (worker := self.workers.get(event.get("id", -1))) is None:
            return
        if "stage" in event or "done" in event:
            now = time.monotonic()
            worker.strain = max(worker.strain, (now - worker.since) / self.deadline(worker))
            if worker.result is None:
                worker.stage, worker.since = event.get("stage", worker.stage), now
        if "log" in event:
            worker.add_log(event["log"])
        elif "seed" in event:
            worker.seed = event["seed"]
        elif "done" in event:
            worker.answer = event["done"]
            worker.end("pass")
        elif "wrong" in event:
            worker.end("wrong-result", event["wrong"])
        elif "error" in event:
            worker.add_log(f"\n{event['error']}\n")
            worker.end("error", event["error"].split("\n")[0])
        elif "crash" in event:
            worker.frames = event["frames"]
            worker.end("crash", _signal_name(event["crash"]))
        elif "exit" in event and not (stopping and event["exit"] == -signal.SIGKILL):
            worker.died(event["exit"])


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
