"""Press Ctrl-C during a call."""

import signal
import threading
import time

import pytest


def assert_interruptible(call, *, after=0.5):
    """`call` must outlast `after` seconds, raise when interrupted, and leave no worker running."""
    before = set(threading.enumerate())
    main = threading.main_thread().ident
    timer = threading.Timer(after, signal.pthread_kill, (main, signal.SIGINT))
    start = time.monotonic()
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        timer.cancel()
    for worker in set(threading.enumerate()) - before:
        worker.join()
    # Not a speed test: left alone, each call that is given here would take far longer.
    assert time.monotonic() - start < after + 3
