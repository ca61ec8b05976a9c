"""The `tapeformer` command."""

import os
import signal
import sys

from . import _core, _registry


def own_command(prelude: str = "") -> list[str]:
    """The words that start the command in a new process, which imports what this one would."""
    code = (
        f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; {prelude}from tapeformer.__main__ import main; main()"
    )
    return [sys.executable, "-c", code]


def main() -> None:
    # Python has taken these two over. The command expects them as a shell leaves them.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    _registry.declare_versions()
    sys.exit(_core.run_program(list(map(os.fsencode, sys.argv)), list(map(os.fsencode, own_command()))))


if __name__ == "__main__":
    main()
