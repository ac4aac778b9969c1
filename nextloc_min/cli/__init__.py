"""The command line. It is the only package that prints."""

from __future__ import annotations

import argparse
import logging
import os
import sys
from collections.abc import Sequence

from nextloc_min._io import DISK_FULL_ERRNOS
from nextloc_min.cli import commands
from nextloc_min.cli.arguments import create_parser
from nextloc_min.errors import truncate_text

_SIGINT_EXIT_STATUS = 130  # 128 + SIGINT, as shells report it


def _format_error(error: Exception, args: argparse.Namespace) -> str:
    """Add a remedy to system errors. This package's errors include one, and have no `strerror`."""
    if isinstance(error, OSError) and error.strerror:
        if error.errno in DISK_FULL_ERRNOS:
            # A failed write() has no filename, so fall back to --output.
            destination = "standard output"
            if path := error.filename or getattr(args, "output", None):
                directory = path if os.path.isdir(path) else os.path.dirname(path)
                destination = os.path.abspath(directory)
            return f"{destination}: {error.strerror}; free disk space, or choose another output"
        if error.filename:
            return f"{error.filename}: {error.strerror}; check the path and its permissions"
    return str(error) or "out of memory"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        arguments: The command and its arguments. Defaults to `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 1 after an error, or 130 after SIGINT.

    Raises:
        SystemExit: After a usage error, `--help` or `--version`.
    """
    args = create_parser().parse_args(arguments)
    logger, handler = logging.getLogger("nextloc_min"), logging.StreamHandler()
    logger.setLevel(logging.INFO if commands.is_main_process() else logging.ERROR)
    logger.addHandler(handler)
    try:
        args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader closed the pipe. Redirect stdout, so that Python's flush at exit succeeds.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print("nextloc-min: interrupted", file=sys.stderr)
        return _SIGINT_EXIT_STATUS
    except (ValueError, OSError, ModuleNotFoundError, MemoryError) as error:
        print(f"nextloc-min: {truncate_text(_format_error(error, args))}", file=sys.stderr)
        return 1
    finally:
        logger.removeHandler(handler)
    return 0
