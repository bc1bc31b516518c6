"""argparse, with mistakes put as graphmill puts its others: one line that names the cause and the remedy."""

import argparse
import re
from functools import partial
from typing import Any, NoReturn

from graphmill.support.errors import printable, suggest

# Words that people try as the first one, and the commands that they mean.
_ELSEWHERE = {
    "evaluate": ("eval",),
    "similar": ("kge similar",),
    "export": ("kge export", "predict --embeddings"),
    "version": ("--version",),
}
_INVALID_CHOICE = re.compile(r"argument (\S+): invalid choice: ['\"]?(.*?)['\"]? \(choose from ", re.DOTALL)


class Parser(argparse.ArgumentParser):
    """The parsers of its commands are of this class too."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._declared: list[argparse.Action] = []
        self._alternatives: list[list[argparse.Action]] = []  # Of each list, one must be given.
        self._commands: argparse.Action | None = None
        # argparse makes a formatter for each flag, and loads five modules to ask for the terminal's width.
        options |= {"allow_abbrev": False, "formatter_class": partial(argparse.HelpFormatter, width=80)}
        super().__init__(*arguments, **options)

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        self._declared.append(action := super().add_argument(*names, **options))
        return action

    def add_argument_group(self, *arguments: Any, **options: Any) -> Any:
        return self._recording(super().add_argument_group(*arguments, **options))

    def add_mutually_exclusive_group(self, *, required: bool = False) -> Any:
        return self._recording(super().add_mutually_exclusive_group(required=required), required)

    def add_subparsers(self, **options: Any) -> Any:
        self._commands = super().add_subparsers(prog=self.prog, **options)
        return self._commands

    def format_usage(self) -> str:
        self.usage, self.formatter_class = self._short_usage(), argparse.RawDescriptionHelpFormatter
        return super().format_usage()

    def format_help(self) -> str:
        self.usage, self.formatter_class = self._short_usage(), argparse.RawDescriptionHelpFormatter
        return super().format_help()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """argparse would leave unknown words to the outermost parser, which cannot tell what was meant."""
        found, unknown = super().parse_known_args(args, namespace)
        if unknown and not unknown[0].startswith("-"):
            self.error(f"{unknown[0]!r} is one word too many. Put quotes around a value that has spaces")
        if unknown:
            from difflib import get_close_matches

            flag = unknown[0].partition("=")[0]
            flags = [one for action in self._declared for one in action.option_strings]
            longer = [one for one in flags if one.startswith(flag)]
            nearest = get_close_matches(flag, longer or flags, n=1, cutoff=0 if longer else 0.75)
            self.error(f"{flag} is not a flag of this command" + "".join(f". Did you mean {one}?" for one in nearest))
        return found, unknown

    def error(self, message: str) -> NoReturn:
        if invalid := _INVALID_CHOICE.match(message):
            message = self._not_a_choice(invalid[1].split("/")[-1], invalid[2]) or message
        message = re.sub(r"^the following arguments are required: (.*)", r"it needs \1", message)
        message = message.replace("needs COMMAND", "needs a command")
        message = re.sub(r"^one of the arguments (.*) is required", r"it needs one of \1", message)
        message = re.sub(r"\bargument (-\w+/)?(?=-|[A-Z])", "", message)
        stop = "" if message.endswith((".", "?")) else "."
        self.exit(2, printable(f"{self.format_usage()}error: {message}{stop} See `{self.prog} --help`.\n"))

    def _not_a_choice(self, name: str, value: str) -> str | None:
        for action in self._declared:
            if name in action.option_strings and action.choices:
                return f"{name} cannot be {value!r}. {suggest(value, action.choices)}"
        if not (self._commands and self._commands.choices):
            return None
        meant = _ELSEWHERE.get(value) if " " not in self.prog else None
        remedy = f"Did you mean {' or '.join(map(repr, meant))}?" if meant else suggest(value, self._commands.choices)
        return f"{value!r} is not a command. {remedy}"

    def _short_usage(self) -> str:
        """Only what must be given: the other flags follow it anyway, and would fill a screen."""
        words = [_shown(action) for action in self._declared if not action.option_strings]
        if commands := list((self._commands and self._commands.choices) or ()):
            words.append(f"{{{','.join(commands)}}}" if len(commands) <= 6 else "COMMAND")
        words += [_shown(action) for action in self._declared if action.option_strings and action.required]
        words += [f"({' | '.join(map(_shown, actions))})" for actions in self._alternatives]
        return " ".join(["%(prog)s", *words, "[flags]"])

    def _recording(self, group: Any, one_required: bool = False) -> Any:
        """argparse does not tell what a group holds, so its arguments are noted as they are added."""
        add, add_exclusive = group.add_argument, group.add_mutually_exclusive_group
        members: list[argparse.Action] = []
        self._alternatives += [members] * one_required

        def add_argument(*names: Any, **options: Any) -> argparse.Action:
            members.append(add(*names, **options))
            self._declared.append(members[-1])
            return members[-1]

        group.add_argument = add_argument
        group.add_mutually_exclusive_group = lambda required=False: self._recording(
            add_exclusive(required=required), required
        )
        return group


def _shown(action: argparse.Action) -> str:
    flag = [one for one in action.option_strings if one.startswith("--")][:1]
    text = " ".join([*flag, *[str(action.metavar or action.dest.upper())] * (action.nargs != 0)])
    return f"[{text}]" if action.nargs == "?" else f"{text}..." if action.nargs == "+" else text
