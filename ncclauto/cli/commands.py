"""What each command does. Results go to stdout, once per job; messages go to stderr."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TextIO

from ncclauto import programs
from ncclauto.agreement.store import release_port
from ncclauto.checks import baseline
from ncclauto.cli import doctor as examination
from ncclauto.cli import share, terminal
from ncclauto.env import changes as settings
from ncclauto.env import save
from ncclauto.env.answer import Answer
from ncclauto.env.files import replace as replace_file
from ncclauto.explain import causes as explanation
from ncclauto.explain import files, snapshot, verdict_text
from ncclauto.launch import command_checks, servers
from ncclauto.options import OPTIONS, flag, resolve, stacks_folder, variable
from ncclauto.report import (
    SCHEMA,
    BenchReport,
    Finding,
    Report,
    UsageError,
    as_json,
    by_importance,
    markers,
    misuse,
)
from ncclauto.report.layout import field
from ncclauto.report.layout import findings as paragraphs
from ncclauto.report.probe_view import only_gloo
from ncclauto.session.arguments import Arguments
from ncclauto.session.orders import Placement
from ncclauto.session.request import Request
from ncclauto.session.run import Agreed, exports, run_session, watching
from ncclauto.text import counted, listing, now


def probe(arguments: Namespace) -> int:
    given = _arguments(arguments, cache=False)
    with given.telling_peers(_say_now):
        share.check(arguments.share)
        if arguments.format and not arguments.save:
            raise misuse("--format needs --save")
        if arguments.json and "-" in arguments.save:
            raise misuse("--json and --save - would both write to stdout")
        targets = [save.target(name, arguments.format) for name in dict.fromkeys(arguments.save)]
        request = given.request(progress=terminal.Lines(), from_cli=True, saves=bool(targets))
    agreed = _run(request)
    report = agreed.report
    answer = request.answer(report, agreed.placement)
    notes = _about_inputs(request, answer)
    saved = []
    for target in targets if report.ok and agreed.placement.local_rank == 0 else ():
        try:
            if target.path is None:
                sys.stdout.write(
                    "".join(f"{line}\n" for line in save.render(answer, target.format))
                )
            elif save.write(target, answer):
                saved.append(target)
            notes += save.notes(target, answer)
        except UsageError as error:
            notes.append(Finding("not-saved", "error", f"Not saved to {target}: {error}."))
    refused = [finding for finding in notes if finding.severity == "error"]
    report = replace(report, findings=by_importance([*report.findings, *notes]))
    stream = sys.stderr if "-" in arguments.save else sys.stdout
    _give(request, report, agreed.placement, arguments.json, stream, _next_steps(report, saved))
    _share(arguments, request, report)
    return 2 if refused else 0 if report.ok else 1


def bench(arguments: Namespace) -> int:
    given = _arguments(arguments)
    with given.telling_peers(_say_now):
        share.check(arguments.share)
        request = given.request(progress=terminal.Lines(), from_cli=True)
    report = BenchReport.of((agreed := _run(request)).report)
    _give(request, report, agreed.placement, arguments.json, sys.stdout)
    _share(arguments, request, report)
    return 0 if report.ok else 1


def run(arguments: Namespace) -> int:
    command = arguments.program[arguments.program[:1] == ["--"] :]
    if not command:
        raise misuse("nothing to run; write `ncclauto run -- COMMAND...`")
    given = replace(
        _arguments(arguments, cache=True), server=servers.recognise(command, os.environ)
    )
    with given.telling_peers(_say_now):
        request = given.request(progress=terminal.Lines(), from_cli=True)
    if not (program := shutil.which(command[0], path=request.baseline.get("PATH"))):
        hint = f"; try `ncclauto run -- python {command[0]}`" if command[0].endswith(".py") else ""
        terminal.say(f"{command[0]}: command not found, or not executable{hint}")
        return 126 if os.path.exists(command[0]) and "/" in command[0] else 127
    agreed = _run(request)
    report = agreed.report
    environ = _environment_of_job(request, agreed, command)
    if request.job.index == 0:
        notes = [
            *(command_checks.check(command, program, report, environ) if report.ok else ()),
            *(command_checks.of_server(request.server, report, environ) if request.server else ()),
        ]
        report = replace(report, findings=by_importance([*report.findings, *notes]))
    request.write_report(report)
    if request.job.index > 0:
        _tell_follower(report, agreed.placement)
    elif not report.ok:
        terminal.show(str(report).split("\n"), sys.stderr)
        terminal.say(f"{command[0]} was not started")
    else:
        for finding in (finding for finding in report.findings if finding.severity != "info"):
            for line in (str(finding), *finding.traceback):
                terminal.say(line)
        terminal.say(f"starting {command[0]}{_what_was_verified(report)}")
    if not report.ok:
        return 1
    if not request.options.disable:
        wait = request.options.policy.heartbeat_timeout
        release_port(request.rendezvous, wait, crowded=not report.verified)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, command, environ)
    except OSError as error:
        terminal.say(f"cannot run {command[0]}: {error.strerror}")
        return 126


def _environment_of_job(request: Request, agreed: Agreed, command: list[str]) -> dict[str, str]:
    environ = settings.applied(exports(request, agreed), request.environ)
    environ = settings.applied(watching(request, agreed, environ, command), environ)
    if not request.options.watch:
        environ[variable("watch")] = "off"  # for a script that calls ncclauto itself
    elif not request.options.disable:
        environ.setdefault("PYTHONFAULTHANDLER", "1")  # a segfault then leaves its line in the log
    return environ


def _what_was_verified(report: Report) -> str:
    if not report.verified:
        return ""
    changes = str(settings.Changes(report.env, report.host_env))
    trial = f"a trial on {counted(report.world_size, 'rank')} passed{only_gloo(report)}"
    return f" with {changes or 'your settings unchanged'}, after {trial}"


def doctor(arguments: Namespace) -> int:
    share.check(arguments.share)
    earlier = None if arguments.baseline is None else baseline.read(arguments.baseline)
    host, findings = examination.examine(
        resolve(_arguments(arguments).options, os.environ, "doctor", flag), dict(os.environ)
    )
    summary, facts = examination.summary(host), baseline.facts(host, os.environ)
    findings = by_importance(
        [*(baseline.compare(earlier, facts, host) if earlier else ()), *findings]
    )
    if not arguments.json:
        lines = chain.from_iterable(field(*item) for item in summary.items())
        terminal.show(chain(lines, [""]), sys.stdout)
        if all(finding.severity == "info" for finding in findings):
            message = "No fault found. To test communication, run `ncclauto probe`."
            findings.append(Finding("clean", "info", message))
    status = _conclude(arguments, findings, host=summary, facts=as_json(facts), time=now())
    share.write(arguments.share, "doctor", findings, host=host)
    return status


def explain(arguments: Namespace) -> int:
    if not arguments.logs and sys.stdin.isatty():
        raise misuse("give a log file, or pipe one in: ncclauto explain job.log")
    share.check(arguments.share)
    evidence = files.gather(arguments.logs or ["-"])
    if evidence.reports and evidence.files == 1:
        report, content = evidence.reports[0]
        lines = str(report).split("\n") if "trials" in content else paragraphs(report.findings)
        terminal.show([json.dumps(content)] if arguments.json else lines, sys.stdout)
        share.write(
            arguments.share, "explain", report.findings, report=report if report.trials else None
        )
        return 0 if report.ok else 1
    status = _conclude(arguments, findings := by_importance(explanation.explain(evidence)))
    share.write(arguments.share, "explain", findings, log=evidence.log)
    return status


def inspect(arguments: Namespace) -> int:
    from ncclauto.live import inspection

    share.check(arguments.share)
    options = resolve(_arguments(arguments).options, os.environ, "inspect", flag)
    folder = stacks_folder(options, os.environ)
    try:
        if arguments.folder:
            os.makedirs(arguments.folder, exist_ok=True)
        snapshots = inspection.snapshots(folder, arguments.pid, options.seconds)
        for each in snapshots if arguments.folder else ():
            name = f"{socket.gethostname()}.{each.job}{snapshot.SUFFIX}"
            replace_file(Path(arguments.folder, name), each.dumps())
    except OSError as error:
        raise misuse(f"cannot save to {arguments.folder}: {error.strerror}") from None
    message = "No rank of yours was found on this host, and NCCL's RAS service did not answer."
    advice = "Run this on one of the job's hosts. If the job has a container, run it in there."
    nothing = Finding("no-job", "info", message, advice)
    findings = by_importance(verdict_text.findings(snapshots)) or [nothing]
    status = _conclude(arguments, findings)
    share.write(arguments.share, "inspect", findings)
    return status


def _share(arguments: Namespace, request: Request, report: Report) -> None:
    if request.job.index == 0:
        command = arguments.subcommand
        share.write(
            arguments.share, command, report.findings, options=request.options, report=report
        )


def _conclude(arguments: Namespace, findings: list[Finding], **more: object) -> int:
    ok = all(finding.severity != "error" for finding in findings)
    if arguments.json:
        report = {"schema": SCHEMA, "ok": ok, "findings": [*map(as_json, findings)], **more}
        print(json.dumps(report))
    else:
        terminal.show(paragraphs(findings), sys.stdout)
    return 0 if ok else 1


def _arguments(arguments: Namespace, **defaults: object) -> Arguments:
    given = {name: value for name, value in vars(arguments).items() if name in OPTIONS}
    return Arguments(
        given, dict(os.environ), defaults, flag, command=arguments.subcommand
    )  # before torch's import adds to it


def _say_now(error: UsageError) -> None:
    terminal.say(f"{error} (telling the other ranks or nodes)")


def _run(request: Request) -> Agreed:
    # Several ranks would garble a terminal, and a command's runs are too long to show just one.
    live = request.job.size == 1 and sys.stderr.isatty() and not request.options.command
    with contextlib.closing(terminal.Spinner() if live else terminal.Lines()) as progress:
        return replace(run_session(request.changed(progress=progress), programs.run), store=None)


def _give(
    request: Request,
    report: Report,
    place: Placement,
    as_json: bool,
    stream: TextIO,
    more: Iterable[str] = (),
) -> None:
    request.write_report(report)
    if request.job.index > 0:
        _tell_follower(report, place)
    elif as_json:
        print(json.dumps(report.to_dict()))
    else:
        terminal.show([*str(report).split("\n"), *more], stream)


def _next_steps(report: Report, saved: list[save.Target]) -> Iterator[str]:
    if saved:
        yield from field("Saved to", listing(saved))
    if not report.verified:
        return
    then = "test the job itself with `ncclauto probe -- COMMAND...`, or give its log to "
    then = "give its log to " if report.command else then
    then += "`ncclauto explain`."
    script = next((target for target in saved if target.format.shell), None)
    if not (report.env or report.host_env or (script and _kept_a_fix(report))):
        step = "Start the job. If it fails,"
    elif script and save.job_lines(script):
        step = f"Start the job with {script}, which now holds the fix. If it still fails,"
    elif script:
        step = f"Run `source {shlex.quote(str(script))}`, and start the job. If it still fails,"
    else:
        step = "Start the job with these settings. If it still fails,"
    yield from field(markers.NEXT, f"{step} {then}")


def _kept_a_fix(report: Report) -> bool:
    return any(finding.code == "kept-setting" for finding in report.findings)


def _tell_follower(report: Report, place: Placement) -> None:
    """Print errors on other ranks too: rank 0 may be gone, and people read one node's log."""
    errors = [finding for finding in report.findings if finding.severity == "error"]
    own = [f for f in report.findings if place.host in f.hosts and place.local_rank == 0]
    for finding in dict.fromkeys([*errors[:1], *own] if errors else ()):
        terminal.say(str(finding))


def _about_inputs(request: Request, answer: Answer) -> list[Finding]:
    findings, report, changed = [], answer.report, answer.changes.names()
    needed = {*changed, *request.kept, *answer.untested(answer.inherited)}
    if report.verified and (stale := [name for name in request.stale if name not in needed]):
        message = f"This shell still sets {listing(stale)} from a fix that is no longer needed."
        advice = "Save to env.sh and source it again, or start a new shell."
        findings.append(Finding("old-remedy", "warning", message, advice))
    if report.verified and request.options.env_file and not changed:
        # With GPUs and a CPU build of torch, nothing has read the PYTORCH_* lines.
        by_torch = report.engine != "native" or report.confirmations
        unread = [] if by_torch else [name for name in request.file.changes if "TORCH_" in name]
        but = f" Only torch reads {', '.join(unread)}, so that was not tested." if unread else ""
        message = f"Communication works under {request.options.env_file}.{but}"
        findings.append(Finding("env-file-works", "warning" if unread else "info", message))
    return findings
