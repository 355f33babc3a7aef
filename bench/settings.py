"""What every section of the speed benchmark is given."""

from dataclasses import dataclass
from pathlib import Path

from fixtures import Fixtures


@dataclass(frozen=True)
class Settings:
    fixtures: Fixtures
    binary: Path
    probe: Path
    engine: Path
    repeat: int
    peers: bool
