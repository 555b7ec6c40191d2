"""The command line: a module per command, which parses, calls and prints.

A command's module has `SETTINGS` (the groups, or single settings by name, that it takes),
`EXAMPLES`, `add_arguments(parser)` and `main(args, settings) -> int`. Only the called command is
imported, and it imports torch inside `main`, so that the others start at once.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any

from worker import __version__
from worker.errors import StopError, UsageError
from worker.settings.declare import Setting, settings_of
from worker.settings.load import GROUPS, SETTINGS, settings_from, stated_values, unknown_setting
from worker.telemetry.logs import configure_logging

COMMANDS = {
    "demo": "See it work, on an embedded broker and sample tickets.",
    "run": "Label the tickets in a Kafka topic.",
    "classify": "Label a file of tickets, with no Kafka.",
    "send": "Publish a file of tickets.",
    "tail": "Follow the labels.",
    "train": "Fit a model to labelled tickets.",
    "eval": "Score a model on labelled tickets, or compare two.",
    "dlq": "List, export and replay dead letters.",
    "doctor": "Check a deployment's settings, and say how to fix them.",
    "status": "Show the group's workers, lag and time to drain.",
    "tune": "Measure this device, and save a profile.",
    "record": "Save a topic's arrival times and token lengths, with no text.",
    "plan": "Find the cheapest settings and replicas for a day's load.",
    "completion": "Print a script for the shell's tab completion.",
}
_SETTING_PREFIX = "setting:"


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except StopError as error:
        print(f"ticket-worker: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has seen enough (`| head`). Keep the flush at exit from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def build_parser(commands: Collection[str] = COMMANDS) -> argparse.ArgumentParser:
    """The parser, with the arguments of `commands` filled in."""
    parser = argparse.ArgumentParser(
        prog="ticket-worker",
        description="Classify a Kafka topic of support tickets with a transformer.",
        epilog="Start with `ticket-worker demo`. `ticket-worker COMMAND --help` has examples.",
    )
    parser.add_argument("--version", action="version", version=f"ticket-worker {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name in commands:
            module = _module(name)
            subparser.epilog = f"examples:\n{module.EXAMPLES}"
            module.add_arguments(subparser)
            add_settings(subparser, module.SETTINGS)
    return parser


def add_settings(parser: argparse.ArgumentParser, wanted: Collection[type | str]) -> None:
    """Add the flags of whole groups and of single settings."""
    if not wanted:
        return
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="A TOML file of settings. Flags and TICKET_WORKER_* variables override it.",
    )
    for group in GROUPS.values():
        chosen = [s for s in settings_of(group) if group in wanted or s.name in wanted]
        if chosen:
            section = parser.add_argument_group(group.__doc__)
            for setting in chosen:
                flags = filter(None, [setting.declaration.short_flag, setting.flag])
                section.add_argument(*flags, **_flag_options(setting))


def _flag_options(setting: Setting) -> dict[str, Any]:
    text = setting.declaration.help
    if setting.default not in (None, (), False):
        default = ", ".join(setting.default) if setting.repeatable else setting.default
        text += f" Default: {default}."
    text += " Repeatable." if setting.repeatable else ""
    options = {"dest": _SETTING_PREFIX + setting.name, "help": text.replace("%", "%%")}
    if setting.item_type is bool:
        return {**options, "action": argparse.BooleanOptionalAction}
    metavar = setting.declaration.metavar or "|".join(setting.choices)
    return {
        **options,
        "action": "append" if setting.repeatable else "store",
        "metavar": metavar or ("N" if setting.item_type in (int, float) else "NAME"),
    }


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"worker.cli.{command}")


def _dispatch(argv: list[str]) -> int:
    args, extra = build_parser(argv[:1]).parse_known_args(argv)
    given = {
        name.removeprefix(_SETTING_PREFIX): value
        for name, value in vars(args).items()
        if name.startswith(_SETTING_PREFIX)
    }
    if extra:
        may_be_secret = any(SETTINGS[name].declaration.secret for name in given if given[name])
        raise _unexpected(extra[0].partition("=")[0], args.command, may_be_secret)
    args.stated = stated_values(given, os.environ, getattr(args, "config", None))
    settings = settings_from(args.stated)
    configure_logging(settings.telemetry)
    status: int = _module(args.command).main(args, settings)
    return status


def _unexpected(word: str, command: str, may_be_secret: bool) -> UsageError:
    flags = [setting.flag for setting in SETTINGS.values()]
    if may_be_secret and not word.startswith("--"):
        return UsageError(f"`{command}` got a word with no flag. Write a property as KEY=VALUE.")
    if word in flags or not word.startswith("-"):
        return UsageError(f"`{command}` does not take {word}. See ticket-worker {command} --help.")
    return unknown_setting(word, flags)
