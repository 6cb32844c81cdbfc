"""What a caller asks for, and the environment that its trials start from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from ncclauto import settings, variables
from ncclauto.agreement.store import Meeting
from ncclauto.job import Job
from ncclauto.options import Options
from ncclauto.output import envfile
from ncclauto.report import Env, Trial
from ncclauto.settings import Changes


class Progress:
    """Told on rank 0 how the search goes. This one says nothing."""

    def started(self, name: str) -> None:
        pass

    def finished(self, trial: Trial) -> None:
        pass

    def say(self, text: str) -> None:
        pass


@dataclass(frozen=True)
class Call:
    # "save" is a probe whose result will be trusted later; "group" goes on to make one.
    purpose: Literal["probe", "save", "run", "configure", "group"]
    job: Job
    options: Options
    environ: Mapping[str, str]
    meeting: Meeting = field(default_factory=Meeting)
    progress: Progress = field(default_factory=Progress)
    whole_node: bool = False
    device: int | None = None
    nccl_used: bool = False

    @property
    def exports(self) -> bool:
        return self.purpose in ("run", "configure", "group")

    @cached_property
    def file(self) -> envfile.EnvFile:
        path = self.options.env_file
        return envfile.read(Path(path), environ=self.environ) if path else envfile.EnvFile()

    @cached_property
    def reset(self) -> Env:
        """From the caller's environment to the trials': our earlier answer out, the file in."""
        return settings.undo(self.environ) | self.file.changes | {settings.RECORD: None}

    @cached_property
    def baseline(self) -> dict[str, str]:
        return settings.applied(self.reset, self.environ)

    def accept(self, changes: Changes) -> None:
        """Raise ValueError unless another process may make these changes to our environment."""
        changes.check()
        for name in changes.names():
            if not variables.is_transport(name) and name not in self.file.changes:
                raise ValueError(f"{name} is not ours to unset")
