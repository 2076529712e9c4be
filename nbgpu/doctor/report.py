"""The doctor's findings."""

import json
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

from nbgpu.result import Result

Status = Literal["pass", "fail", "skipped"]


class Verdict(NamedTuple):
    status: Status
    reason: str
    fix: str | None = None  # in place of the check's usual one


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    reason: str
    fix: str | None = None


@dataclass(frozen=True)
class Report(Result):
    _view = "doctor"

    nbgpu: str
    python: str
    platform: str
    checks: tuple[Check, ...]

    @property
    def ok(self) -> bool:
        return all(check.status != "fail" for check in self.checks)

    def to_json(self) -> str:
        return json.dumps({"ok": self.ok, **asdict(self)}, indent=2)
