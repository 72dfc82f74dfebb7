"""What is wrong with a user's input, told as file, cause and remedy."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Problem:
    """One fault. `where` is a file, or else the option or case that it concerns."""

    where: Path | str
    cause: str
    remedy: str
    case: str | None = None

    @classmethod
    def of(cls, error: OSError) -> Self:
        remedy = "Check the path, its permissions and the free space, then run the command again"
        # A copy names both its files, and it is the second that a full disk stops.
        path = error.filename2 or error.filename or "file system"
        return cls(path, error.strerror or str(error), remedy)

    def __str__(self) -> str:
        prefix = f"{self.case}: " if self.case else ""
        return escape_surrogates(f"{prefix}{self.where}: {self.cause}. {self.remedy}.")


class InputError(Exception):
    """Input that cannot be used. The command line prints it without a traceback and exits with 1."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    @classmethod
    def at(cls, where: Path | str, cause: str, remedy: str) -> Self:
        return cls(Problem(where, cause, remedy))

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class UsageError(InputError):
    """Options that are missing or contradict each other. The command line exits with 2."""


@contextmanager
def exiting_plainly() -> Iterator[None]:
    """End with the message alone, for code that runs inside a stock nnU-Net command."""
    try:
        yield
    except InputError as error:
        raise SystemExit(f"error: {error}") from None
    except OSError as error:
        if not error.filename and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise SystemExit(f"error: {Problem.of(error)}") from None


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join items for a message, cutting a long list short."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def escape_surrogates(text: str) -> str:
    """Make a file name that is not UTF-8 printable."""
    return text.encode(errors="backslashreplace").decode()


def first_line(error: BaseException) -> str:
    """Libraries' errors can run to pages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
