"""What every command shares: arguments, messages, progress and the exit status."""

import argparse
import io
import os
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from pipeline import VERSION
from pipeline.errors import InputError


class ArgumentParser(argparse.ArgumentParser):
    """An argument parser that has --version, and raises InputError."""

    def __init__(self, description: str | None, epilog: str | None = None) -> None:
        super().__init__(description=description, epilog=epilog)
        self.add_argument("--version", action="version", version=f"udasd {VERSION}")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")


def escape_controls(text: object) -> str:
    """Escape control characters, so that a file name cannot break a line or control a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def log_message(message: object) -> None:
    """Print one line to standard error. Standard output is for results."""
    print(escape_controls(message), file=sys.stderr, flush=True)


def run_command(main: Callable[[], int]) -> int:
    """Run main and return its exit status. InputError and OSError give one line and status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = main()
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    except (InputError, OSError) as error:
        if isinstance(error, OSError) and error.filename:
            log_message(f"error: {error.filename}: {error.strerror}")
        else:
            log_message(f"error: {error}")
        return 2


def format_duration(seconds: float) -> str:
    """Return a duration in seconds, minutes or hours."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


class Progress:
    """Reports work done and time left: one updating line on a terminal, a few lines in a log.

    With quiet, a job that ends before its first report prints nothing.
    """

    def __init__(self, title: str, total: int, initial: int = 0, quiet: bool = False) -> None:
        self.title = escape_controls(title)
        self.total = total
        self.initial = initial
        self.quiet = quiet
        self.start_time = time.monotonic()
        self.report_time = self.start_time

    def update(self, completed: int, detail: str = "") -> None:
        """Report that completed of the total units are done, if a report is due."""
        now = time.monotonic()
        is_terminal = sys.stderr.isatty()
        is_finished = completed == self.total
        is_due = now - self.report_time > (1 if is_terminal else 10)
        if not is_due and (self.quiet or not is_finished):
            return
        self.report_time = now
        self.quiet = False
        elapsed = now - self.start_time
        remaining = elapsed * (self.total - completed) / (completed - self.initial)
        timing = f"{format_duration(remaining)} left"
        if is_finished:
            timing = f"took {format_duration(elapsed)}"
        line = f"{self.title} {completed}/{self.total}{detail}, {timing}"
        end = "\r" if is_terminal and not is_finished else "\n"
        print(line.ljust(79) if is_terminal else line, end=end, file=sys.stderr, flush=True)
