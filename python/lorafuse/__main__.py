"""The `lorafuse` command, which is compiled into the native module."""

import json
import os
import signal
import sys

from lorafuse._loader import require_mlx
from lorafuse._outcome import Error


def main() -> int:
    # The command expects the state that a Rust program starts in. Ctrl-C ends the process, unless
    # the parent has it ignored, and no file that is opened can take the place of a closed stream.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    try:
        require_mlx()
    except Error as error:
        if "--json" in sys.argv:
            print(json.dumps(error.report, indent=2))
        print(f"error: {error}", file=sys.stderr)
        return 1
    from lorafuse import _native

    return _native.main(["lorafuse", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
