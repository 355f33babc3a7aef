"""Shows the notes and the progress of a running job."""

import sys

BAR_WIDTH = 30


class Host:
    """The native module calls these methods on the thread that started the job."""

    def __init__(self) -> None:
        self._shown = 0

    def note(self, text: str) -> None:
        self.erase()
        _write(f"note: {text}\n")

    def progress(self, verb: str, done: int, total: int) -> None:
        if _is_watched():
            bar = "=" * (BAR_WIDTH * done // max(total, 1))
            line = f"{verb} [{bar:{BAR_WIDTH}}] {done / 1e6:,.0f}/{total / 1e6:,.0f} MB"
            _write(f"\r{line:{self._shown}}")
            self._shown = max(self._shown, len(line))

    def erase(self) -> None:
        # A notebook obeys a carriage return, but not a terminal's code for erasing.
        if self._shown:
            _write(f"\r{'':{self._shown}}\r")
            self._shown = 0


def _is_watched() -> bool:
    """Whether stderr goes to a terminal or a notebook, and not to a log."""
    return sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)


def _write(text: str) -> None:
    if sys.stderr is not None:
        sys.stderr.write(text)
        sys.stderr.flush()
