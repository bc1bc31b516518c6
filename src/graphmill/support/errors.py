"""The errors that users are meant to see."""

import re
import unicodedata
from collections.abc import Iterable


class InputError(ValueError):
    """Bad usage or input. The message names the file, the place, the cause and the remedy.

    The command line prints it without a traceback and exits with status 2.
    """


class WriteFailed(InputError):
    """The disk is at fault, and not the input."""


class NotFinite(InputError):
    """A model's numbers overflowed. Going on from a checkpoint would only repeat it."""


def suggest(wrong: str, known: Iterable[str]) -> str:
    """The remedy for a name that is not known: the nearest one, and what there is to choose from."""
    from difflib import get_close_matches

    names = list(known)
    listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    nearest = get_close_matches(wrong, names, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}Choose from: {listed}." if names else "There are none."


def spelled(name: str) -> str:
    """An id in quotes. One whose accents are characters of their own looks like another id, so they are escaped."""
    return repr(name) if unicodedata.is_normalized("NFC", name) else f"{name!a} (not in Unicode's usual form, NFC)"


def printable(text: str) -> str:
    """Users' text must not steer the terminal, so control characters are shown as escapes."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def without_secrets(text: str) -> str:
    """Messages go to logs, so they show neither a URL's password nor its signature."""
    return re.sub(r"(?<=://)([^/:@\s]*):[^/\s]*@", r"\1@", re.sub(r"(https?://[^\s?]*)\?[^\s'\"]*", r"\1", text))


class Interrupted(KeyboardInterrupt):
    """A signal ended the work. The message says what was kept."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


class RankFailed(RuntimeError):
    """Another process of the job died or stalled. The command line prints the message and exits with status 1."""
