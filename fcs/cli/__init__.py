"""The ``fcs`` command. Nothing heavy is imported until the arguments have been parsed."""

import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from fcs.cli.arguments import UsageError, build_parser
from fcs.errors import FcsError

_FILE_LIBRARIES = ("openpyxl", "pyarrow", "pyreadstat")


class _Terminated(BaseException):
    """SIGTERM as an exception, so that half-written files are removed."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. Each warning and error is one line."""
    before = signal.signal(signal.SIGTERM, _terminate)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            warnings.simplefilter("default", UserWarning)
            # Reading has refused every such code, but for those that the user called real.
            warnings.filterwarnings("ignore", "(?s).*fcs takes that for a real value")
            _run(argv)
    except UsageError as error:
        return _fail(error, 2)
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    except _Terminated:
        return _fail("Terminated.", 143)
    except BrokenPipeError:
        # Python flushes again on exit, and would report that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _fail("The output was closed before all of it was written.", 141)
    except Exception as error:
        if os.environ.get("FCS_TRACEBACK"):
            raise
        return _fail(_explain(error), 1)
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0


def _run(argv: Sequence[str] | None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may lack a name's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = build_parser().parse_args(argv)
    from fcs.cli import commands

    getattr(commands, f"run_{arguments.command}")(arguments)
    sys.stdout.flush()


def _terminate(number: int, frame: Any) -> None:
    raise _Terminated


def _explain(error: Exception) -> str:
    if isinstance(error, FcsError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name in _FILE_LIBRARIES:
        return f"This kind of file needs {error.name}: pip install 'fcs-mice[files]'."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, MemoryError):
        return "There is not enough memory."
    return f"{type(error).__name__}: {error} (FCS_TRACEBACK=1 shows where)."


def _show_warning(message: Any, *origin: Any, **more: Any) -> None:
    _say("warning", message)


def _fail(message: object, status: int) -> int:
    _say("error", message)
    return status


def _say(level: str, message: object) -> None:
    print(f"fcs: {level}:", *map(str.strip, str(message).splitlines()), file=sys.stderr)
