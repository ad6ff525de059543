"""A chat's input. A line is an answer only if all of it was typed after the question was shown."""

import os
import select
import sys
from collections import deque
from contextlib import suppress

from ..values import InvalidValue, printable
from .output import note, write_aside

_PROMPT = "you> "


class Keyboard:
    """Its methods raise `EOFError` at the end of the input, and `KeyboardInterrupt` on Ctrl-C."""

    def __init__(self) -> None:
        # Whether somebody sees the questions and can answer them. A pipe's lines are all early.
        self.attended = sys.stdin.isatty() and sys.stderr.isatty()
        self.reading = False
        self._early: deque[str] = deque()
        self._lines = 0
        if self.attended:
            with suppress(ImportError):
                import readline  # noqa: F401  # It gives `input` editing and history.

    def message(self) -> str:
        if not self._early:
            return self._read(_PROMPT)
        note(_PROMPT + self._early[0])
        return self._early.popleft()

    def answer(self, prompt: str) -> str:
        """Whole lines that were typed ahead become the next messages. Part of one is dropped."""
        if sys.platform == "win32":
            import msvcrt

            while msvcrt.kbhit():
                msvcrt.getwch()
        else:
            import termios

            early = b""
            while select.select([0], [], [], 0)[0] and (piece := os.read(0, 65536)):
                early += piece
            termios.tcflush(0, termios.TCIFLUSH)
            self._early += filter(str.strip, early.decode(errors="replace").splitlines())
        return self._read(printable(prompt)).strip()

    def _read(self, prompt: str) -> str:
        try:
            self.reading = True
            return self._from_terminal(prompt) if self.attended else self._from_pipe()
        finally:
            self.reading = False

    def _from_terminal(self, prompt: str) -> str:
        while True:
            if not sys.stdout.isatty():  # `input` would put its prompt among the replies.
                write_aside(prompt)
            try:
                return input(prompt if sys.stdout.isatty() else "")
            except UnicodeDecodeError:
                note(f"That line is not {sys.stdin.encoding} text. Type it again.")

    def _from_pipe(self) -> str:
        self._lines += 1
        if not (line := sys.stdin.buffer.readline()):
            raise EOFError
        try:
            return line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise InvalidValue(f"standard input, line {self._lines}: not UTF-8 text") from None
