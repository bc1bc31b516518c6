"""argparse, with mistakes put as graphmill puts its others: one line that names the cause and the remedy."""

import argparse
import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, NoReturn

from graphmill.support.errors import printable, suggest

# Words that people try as the first one, and the commands that they mean.
_ELSEWHERE = {
    "train": ("gnn train", "kge train"),
    "predict": ("gnn predict", "kge predict"),
    "eval": ("kge eval",),
    "evaluate": ("kge eval",),
    "similar": ("kge similar",),
    "export": ("kge export", "gnn predict --embeddings"),
    "version": ("--version",),
}


class Parser(argparse.ArgumentParser):
    """The parsers of its commands are of this class too."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options |= {"allow_abbrev": False, "formatter_class": _ShortUsage}
        super().__init__(*arguments, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """argparse would leave unknown words to the outermost parser, which cannot tell what was meant."""
        found, unknown = super().parse_known_args(args, namespace)
        if unknown and not unknown[0].startswith("-"):
            self.error(f"{unknown[0]!r} is one word too many. Put quotes around a value that has spaces")
        if unknown:
            flag, flags = unknown[0].partition("=")[0], list(self._option_string_actions)
            longer = [one for one in flags if one.startswith(flag)]
            nearest = get_close_matches(flag, longer or flags, n=1, cutoff=0 if longer else 0.75)
            self.error(f"{flag} is not a flag of this command" + "".join(f". Did you mean {one}?" for one in nearest))
        return found, unknown

    def error(self, message: str) -> NoReturn:
        message = re.sub(r"^the following arguments are required: (.*)", r"it needs \1", message)
        message = message.replace("needs COMMAND", "needs a command")
        message = re.sub(r"^one of the arguments (.*) is required", r"it needs one of \1", message)
        message = re.sub(r"\bargument (-\w+/)?(?=-|[A-Z])", "", message)
        stop = "" if message.endswith((".", "?")) else "."
        self.exit(2, printable(f"{self.format_usage()}error: {message}{stop} See `{self.prog} --help`.\n"))

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is None or value in action.choices:
            return
        if not isinstance(action, argparse._SubParsersAction):
            self.error(f"{action.option_strings[-1]} cannot be {value!r}. {suggest(value, action.choices)}")
        meant = _ELSEWHERE.get(value) if " " not in self.prog else None
        remedy = f"Did you mean {' or '.join(map(repr, meant))}?" if meant else suggest(value, action.choices)
        self.error(f"{value!r} is not a command. {remedy}")


class _ShortUsage(argparse.RawDescriptionHelpFormatter):
    """The usage shows only what must be given: the other flags follow it anyway, and would fill a screen."""

    def add_usage(self, usage: Any, actions: Iterable[argparse.Action], groups: Any, prefix: Any = None) -> None:
        choices = [[*map(_shown, group._group_actions)] for group in groups if group.required]
        words = [_shown(action) for action in actions if not action.option_strings]
        words += [_shown(action) for action in actions if action.option_strings and action.required]
        words += [f"({' | '.join(choice)})" for choice in choices]
        made = " ".join(["%(prog)s", *words, "[flags]"])
        # With a prefix, argparse is asking for the name that the commands below will carry.
        super().add_usage(usage or made if prefix is None else usage, actions, groups, prefix)


def _shown(action: argparse.Action) -> str:
    if isinstance(action, argparse._SubParsersAction):
        return f"{{{','.join(action.choices)}}}" if len(action.choices) <= 6 else "COMMAND"
    flag = [one for one in action.option_strings if one.startswith("--")][:1]
    text = " ".join([*flag, *[str(action.metavar or action.dest.upper())] * (action.nargs != 0)])
    return f"[{text}]" if action.nargs == "?" else f"{text}..." if action.nargs == "+" else text
