"""The command line: arguments, signals and exit statuses. `commands` does the work."""

import argparse
import contextlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ncclauto import __version__, commands
from ncclauto.options import OPTIONS, flag
from ncclauto.output.formats import FORMATS
from ncclauto.report import Error, UsageError, misuse

_SUMMARIES = {
    "probe": "find settings that work, and print or save them",
    "run": "probe, then run a command under the result",
    "doctor": "inspect this host, without a trial",
    "explain": "find the first cause in a failed job's log",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise misuse(f"{message} (see `{self.prog} --help`)")


class _Signalled(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def _parser() -> _Parser:
    parser = _Parser(
        prog="ncclauto",
        description="Find NCCL settings that work, before your job starts.",
        epilog="Start with: ncclauto probe --save env.sh",
    )
    parser.add_argument("--version", action="version", version=f"ncclauto {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    probe, run, doctor, explain = (
        subparsers.add_parser(
            name, help=text, description=text.capitalize() + ".", allow_abbrev=False
        )
        for name, text in _SUMMARIES.items()
    )
    probe.add_argument(
        "--save",
        action="append",
        default=[],
        metavar="FILE",
        help="merge the result into this file; - for stdout; repeatable",
    )
    probe.add_argument(
        "--format", choices=sorted(FORMATS), help="of --save (default: by the file's name)"
    )
    for sub in (probe, doctor, explain):
        sub.add_argument("--json", action="store_true", help="print one JSON object")
    for name, option in OPTIONS.items():
        for sub in (
            (probe, run, doctor) if name in ("nproc", "nccl_lib", "env_file") else (probe, run)
        ):
            sub.add_argument(
                flag(name),
                action="append" if option.repeatable else "store",
                metavar=option.metavar,
                help=option.help,
            )
    run.usage = "ncclauto run [options] -- COMMAND..."
    run.add_argument("program", nargs=argparse.REMAINDER, metavar="COMMAND")
    explain.add_argument(
        "log", nargs="?", default="-", metavar="LOG", help="a file, or - for stdin"
    )
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    # DeepSpeed puts --local_rank=N first, and torch.distributed.launch --local-rank=N.
    while words and words[0].startswith(("--local_rank=", "--local-rank=")):
        words.pop(0)
    if words[:1] == ["probe"]:
        words = [word for word in words if not word.startswith(("--local_rank=", "--local-rank="))]
    return _parser().parse_args(words)


def _interrupt(number: int, _: object) -> None:
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.SIG_IGN)  # a second signal must not cut the clean-up short
    raise _Signalled(number)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError):
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        arguments = _parse(words)
        status: int = getattr(commands, arguments.command)(arguments)
        sys.stdout.flush()
    except Error as error:
        print(f"ncclauto: {error}", file=sys.stderr)
        if "--json" in words and words[0] != "run":
            print(json.dumps(error.report.to_dict()), flush=True)
        status = 2 if isinstance(error, UsageError) else 1
    except (_Signalled, BrokenPipeError) as ending:
        # Die of the signal itself, so that a shell loop or a launcher sees what happened.
        number = getattr(ending, "number", signal.SIGPIPE)
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        status = 128 + number
    if "torch" in sys.modules and argv is None:
        sys.stderr.flush()
        os._exit(status)  # torch's exit handlers are slow, and a thread may be stuck in the store
    return status
