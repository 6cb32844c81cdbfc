"""Complete a host's facts with what only its drivers know."""

from dataclasses import replace
from typing import Any

from ncclauto import wire
from ncclauto.host import gpus
from ncclauto.host.facts import Host
from ncclauto.trial.runner import Runner, Tick


def ask_drivers(
    host: Host, mask: str | None, runner: Runner, timeout: float | None, tick: Tick
) -> Host:
    """Ask CUDA, NVML and libnccl side by side. One that fails does not silence the others."""
    deadlines = {"rocm": 120.0} if host.torch.build == "rocm" else {"cuda": 120.0, "nvml": 30.0}
    if host.nccl_lib:
        deadlines["nccl"] = 120.0
    names = list(deadlines)
    runner.wait_ready(tick)
    runner.start(
        [
            {"id": i, "ask": name, "env": {}, "library": host.nccl_lib}
            for i, name in enumerate(names)
        ],
        lambda worker: max(timeout, 5) if timeout else deadlines[names[worker.id]],
    )
    while any(worker.result is None for worker in runner.poll()):
        tick()
    runner.stop(5, tick)

    facts: dict[str, Any] = {"mask": mask, "device_nodes": gpus.device_nodes()}
    for name, worker in zip(names, runner.workers.values(), strict=True):
        if name == "nccl":
            host = replace(host, **worker.answer or {"nccl_error": worker.detail})
        elif worker.result == "pass":
            facts |= worker.answer
        elif name == "nvml":
            facts["nvml_error"] = worker.detail
        else:
            facts |= {"status": gpus.NO_ANSWER, "error": f"cuInit: {worker.detail}"}
    facts["on_bus"] = bool(facts.get("visible")) or gpus.on_bus()
    return replace(host, gpus=wire.load(gpus.Gpus, facts))
