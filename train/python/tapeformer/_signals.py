"""Signals that would end the process while a run has work to save."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_ASK_TO_END = (signal.SIGTERM, signal.SIGHUP)
# A scheduler may send these too. A program that handles one has a use of its own for it.
_END_BY_DEFAULT = (signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)


class _Signalled(KeyboardInterrupt):
    """The engine takes it for Ctrl-C, and so saves and stops."""


def _can_end_the_process(number: signal.Signals) -> bool:
    handler = signal.getsignal(number)
    return handler is signal.SIG_DFL or (number in _ASK_TO_END and callable(handler))


@contextlib.contextmanager
def saving_on_signals() -> Iterator[None]:
    """Within it, such a signal stops the engine. Afterwards the caller's handlers are back, and it is sent again.

    So the process ends as it would have, once the run is saved. If the caller's handler returns, KeyboardInterrupt is
    raised. Python handles signals only in its main thread, so in any other this does nothing.
    """
    received: list[int] = []
    working = True

    def stop(number: int, _frame: object) -> None:
        received.append(number)
        if working:
            raise _Signalled(signal.Signals(number).name)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = filter(_can_end_the_process, _ASK_TO_END + _END_BY_DEFAULT) if is_main else ()
    handlers = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        working = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
