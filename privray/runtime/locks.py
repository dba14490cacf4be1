"""One process at a time: by the kernel on a file system, and by a lease that is renewed on a store."""

import _thread
import ctypes
import errno
import fcntl
import itertools
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from privray.runtime.console import say, warn
from privray.runtime.locations import is_remote

RENEW_SECONDS, LAPSE_SECONDS = 5.0, 40.0


def locked(path: Path) -> AbstractContextManager[None]:
    """Raises BlockingIOError if a live process holds the lock."""
    return _leased(path) if is_remote(path) else _flocked(path)


@contextmanager
def in_turn(path: Path) -> Iterator[None]:
    """Hold the lock, once any other process has let go of it."""
    with ExitStack() as held:
        for attempt in itertools.count():
            try:
                held.enter_context(locked(path))
                break
            except BlockingIOError:
                if attempt == 10:
                    say("Waiting for another privray process that is releasing this data.")
                time.sleep(0.2)
        yield


@contextmanager
def _flocked(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


class _Lease:
    """Each write is conditional on the last, so two holders cannot both go on. No two machines' clocks are compared."""

    def __init__(self, path: Any) -> None:
        self._path, self._name, self._version = path, secrets.token_hex(16), ""

    def take(self) -> None:
        condition = {"IfNoneMatch": "*"}
        if seen := self._read():
            say(
                f"Waiting up to {LAPSE_SECONDS:g} s to see whether the process that holds {self._path.parent} is alive."
            )
            deadline = time.monotonic() + LAPSE_SECONDS
            while (now := self._read()) == seen and time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 5)
            condition = {"IfMatch": seen[0]} if now else condition
        if not self._write(condition):
            raise BlockingIOError(errno.EAGAIN, "another process holds the lease")

    def renew_until(self, done: threading.Event, interrupt: Callable[[], object]) -> None:
        from botocore.exceptions import BotoCoreError

        while not done.wait(RENEW_SECONDS):
            # If the store is out of reach, so is the work, and the next turn tries again.
            with suppress(OSError, BotoCoreError):
                if not self._write({"IfMatch": self._version}):
                    warn(f"another process has taken over {self._path.parent}.")
                    interrupt()
                    return

    def give_up(self) -> None:
        if self._is_mine():
            self._path.unlink(missing_ok=True)

    def _write(self, condition: dict[str, str]) -> bool:
        try:
            self._version = self._call("put_object", Body=f"{self._name} {secrets.token_hex(8)}", **condition)["ETag"]
        except OSError as error:
            code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if code not in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
                raise
            # A write whose answer was lost fails its own condition when it is repeated.
            return self._is_mine()
        return True

    def _is_mine(self) -> bool:
        found = self._read()
        if is_mine := bool(found and found[1].startswith(self._name)):
            self._version = found[0]
        return is_mine

    def _read(self) -> tuple[str, ...]:
        try:
            return self._call("head_object")["ETag"], self._path.fs.cat_file(self._path.path).decode()
        except FileNotFoundError:
            return ()

    def _call(self, method: str, **arguments: Any) -> Any:
        bucket, _, key = self._path.path.partition("/")
        return self._path.fs.call_s3(method, Bucket=bucket, Key=key, **arguments)


@contextmanager
def _interrupt() -> Iterator[Callable[[], object]]:
    """A call by which another thread raises KeyboardInterrupt in this one."""
    if threading.current_thread() is not threading.main_thread():
        # Signals reach only the main thread. There they are better, as they also end a wait for Ray.
        this, error = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(KeyboardInterrupt)
        yield partial(ctypes.pythonapi.PyThreadState_SetAsyncExc, this, error)
    elif callable(signal.getsignal(signal.SIGINT)):
        yield _thread.interrupt_main
    else:
        # A shell starts its background jobs with SIGINT ignored.
        before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        try:
            yield partial(_thread.interrupt_main, signal.SIGUSR1)
        finally:
            signal.signal(signal.SIGUSR1, before or signal.SIG_DFL)


@contextmanager
def _leased(path: Path) -> Iterator[None]:
    lease, done = _Lease(path), threading.Event()
    lease.take()
    with _interrupt() as interrupt:
        renewing = threading.Thread(target=lease.renew_until, args=(done, interrupt), daemon=True)
        renewing.start()
        try:
            yield
        finally:
            done.set()
            renewing.join()
            lease.give_up()
