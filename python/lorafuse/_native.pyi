from typing import TypeAlias

from lorafuse._host import Host

__all__ = ["fuse_from", "load", "main", "run"]

_Answer: TypeAlias = tuple[str | None, str, str]
_Changes: TypeAlias = tuple[list[str], str | None]

def main(arguments: list[str]) -> int: ...
def run(arguments: list[str], host: Host) -> _Answer: ...
def load(
    arguments: list[str], host: Host, side_files: str | None
) -> tuple[_Answer, _Changes | None]: ...
def fuse_from(
    arguments: list[str],
    host: Host,
    tensors: list[tuple[str, str, tuple[int, ...], memoryview]],
    config: str | None,
) -> tuple[_Answer, _Changes | None]: ...
