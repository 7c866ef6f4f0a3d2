"""What `episodes` and `train` share: choosing a command, and ending it with one message and a status.

It imports nothing slow, since Ctrl-C gives a traceback until `Program.main` has begun.
"""

import argparse
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .errors import KinoloomError, suggest
from .interruption import SIGNALS, Interruption
from .terminal import describe_os_error, printable, say, show


def _call(arguments: argparse.Namespace) -> int:
    return int(arguments.run(arguments))


@dataclass(frozen=True)
class Program:
    """A command-line program with subcommands."""

    name: str
    distribution: str
    """The installed package whose version `--version` shows."""
    description: str
    package: str
    """The package that has a module for each command, with `add_arguments(parser)` and `run(arguments)`."""
    commands: Mapping[str, str]
    """Each command's name, and a sentence about it for `--help`."""
    default: str | None = None
    """The module that runs where no command is named."""
    resumable: Collection[str] = ()
    """The commands that go on where they were interrupted."""
    call: Callable[[argparse.Namespace], int] = _call
    """Calls `arguments.run`. The whole command line is in `arguments.words`."""

    def main(self, argv: Sequence[str] | None = None, signals: Sequence[signal.Signals] = SIGNALS) -> int:
        """Run a command and return its exit status.

        Without `argv`, the process is taken to be the command's own, and to end with it.
        """
        if argv is None:
            _set_up_process()
        words = list(sys.argv[1:] if argv is None else argv)
        command = words[0] if words and words[0] in self.commands else None
        with Interruption(signals) as interruption:
            try:
                return self._run(command, words)
            except BaseException as error:
                # Libraries wrap an interrupt in errors of their own.
                if interruption.received or isinstance(error, KeyboardInterrupt):
                    message, status = self._interrupted(command, interruption.received or signal.SIGINT)
                elif isinstance(error, BrokenPipeError):  # As in `episodes inspect PATH | head`.
                    return 1
                elif explained := _explain(error, words):
                    message, status = explained
                else:
                    raise
                say(f"{self.name}: {message}")
                return status
            finally:
                if argv is None:
                    _drop_unwritten_output()

    def parser(self, command: str | None = None) -> argparse.ArgumentParser:
        """The parser of one command, or of the program. Only the chosen command's module is imported."""
        if command is not None:
            parser = _Parser(prog=f"{self.name} {command}", description=self.commands[command])
        else:
            lines = [f"  {self.name} {name:<10}{summary}" for name, summary in self.commands.items()]
            parser = _Parser(
                prog=self.name,
                usage=None if self.default else "%(prog)s [-h] [--version] COMMAND ...",
                description=self.description,
                epilog="\n".join([f"{'other ' if self.default else ''}commands, each with --help:", *lines]),
                formatter_class=argparse.RawDescriptionHelpFormatter,
            )
            parser.add_argument(
                "--version",
                action=_Version,
                nargs=0,
                const=self.distribution,
                help="show the version and exit",
            )
        if name := command or self.default:
            module = importlib.import_module(f"{self.package}.{name}")
            module.add_arguments(parser)
            parser.set_defaults(run=module.run)
        return parser

    def _run(self, command: str | None, words: list[str]) -> int:
        parser = self.parser(command)
        if command is None and words and not words[0].startswith("-"):
            parser.error(f"there is no command {words[0]!r}; {self._advice(words[0])}")
        arguments = parser.parse_args(words[1:] if command else words, argparse.Namespace(words=words))
        if not (command or self.default):
            parser.error(f"name a command: {', '.join(self.commands)}")
        return self.call(arguments)

    def _advice(self, word: str) -> str:
        if self.default and word.lower().endswith(".toml"):
            return f"did you mean --config {word}?"
        return suggest(word, self.commands)

    def _interrupted(self, command: str | None, by: signal.Signals) -> tuple[str, int]:
        cause = "interrupted" if by == signal.SIGINT else f"stopped by {by.name}"
        if (command or self.default) in self.resumable:
            cause += "; run the command again to resume"
        return cause, 128 + by


class _Parser(argparse.ArgumentParser):
    def print_help(self, file: Any = None) -> None:
        show(self.format_help().rstrip("\n"))  # argparse would hide a failure to write it.

    def exit(self, status: int = 0, message: str | None = None) -> Any:
        super().exit(status, message and printable(message))


class _Version(argparse.Action):
    """`--version`. argparse's own action needs the version beforehand, which would slow every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        show(f"{parser.prog} ({self.const}) {version(self.const)}")
        parser.exit()


def _explain(error: BaseException, words: list[str]) -> tuple[str, int] | None:
    """A message and an exit status. A bug has none, and keeps its traceback."""
    if isinstance(error, KinoloomError):
        return str(error), error.status
    if isinstance(error, OSError):
        return describe_os_error(error)
    if isinstance(error, MemoryError):
        detail = f" ({error})" if str(error) else ""
        return f"out of memory{detail}; ask for less, or use a larger machine", 1
    if isinstance(error, UnicodeEncodeError) and "\udc80" <= error.object[error.start] <= "\udcff":
        stray_byte = error.object[error.start]
        name = next(each for each in [*words, *error.object.split("\n")] if stray_byte in each)
        return f"{name.strip():.300} holds bytes that are not UTF-8; rename it, or set LANG to match it", 2
    return None


def _set_up_process() -> None:
    # Before and after the command there is nothing to tidy, so Ctrl-C may simply end the process.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # The shell closed it.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: printable(f"warning: {message}\n")


def _drop_unwritten_output() -> None:
    """Discard output that cannot be written, which Python would try again as it exits, and complain of."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
