"""What a call returns, raises and warns of."""

import json
import re
import sys
import warnings
from typing import Any


class Fields(dict[str, Any]):
    """A JSON object whose fields are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"there is no field {name}, only {', '.join(self)}") from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]


class Problem(Fields):
    """One thing that is wrong. `subject` is the tensor, module or field that it is about."""

    kind: str
    subject: str | None
    message: str


class Report(Fields):
    """The object that the command prints with `--json`. Its `repr` is what it prints without."""

    ok: bool
    problems: list[Problem]
    warnings: list[str]
    _text = ""

    def __repr__(self) -> str:
        return self._text or super().__repr__()


class FusionWarning(UserWarning):
    """Something to know about a call that succeeded. It is in the report's `warnings` too."""


class Error(Exception):
    """A refusal or a failure. Nothing was written or changed, unless the message says so."""

    kind: str
    """The kind of the first problem, such as "mismatch"."""
    problems: list[Problem]
    report: Report

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message, report)
        self.report = report
        self.problems = report.problems
        self.kind = report.problems[0].kind

    def __str__(self) -> str:
        return str(self.args[0])

    @classmethod
    def of(cls, kind: str, message: str) -> "Error":
        """An error of one problem."""
        problem = Problem(kind=kind, subject=None, message=message)
        return cls(message, Report(ok=False, problems=[problem], warnings=[]))


def report_of(answer: tuple[str | None, str, str]) -> Report:
    """Turns the native module's answer into a report and warnings, or raises its error."""
    summary, text, complaint = answer
    if summary is None:
        # In a group of processes, the first reports for all.
        return Report(ok=True, problems=[], warnings=[])
    report = Report(json.loads(summary, object_hook=Fields))
    report["problems"] = [Problem(problem) for problem in report.problems]
    report._text = text.rstrip()
    for warning in report.warnings:
        warnings.warn(warning, FusionWarning, stacklevel=_level_of_caller())
    if report.ok:
        return report
    if report.problems[0].kind == "usage":
        raise Error.of("usage", _with_keywords(report.problems[0].message))
    raise Error(complaint, report)


def _with_keywords(message: str) -> str:
    """Respells the flags that the command's parser quotes, such as '--min-retained <SHARE>'."""
    flag = r"'--([a-z0-9-]+)(?: <[^']*)?'|(?<!\S)--([a-z0-9-]+)(?: <\S+)?"
    return re.sub(flag, lambda found: (found[1] or found[2]).replace("-", "_"), message)


def _level_of_caller() -> int:
    """The `stacklevel` of the nearest frame outside this package."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    return level
