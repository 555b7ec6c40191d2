"""The parser, built from the declared options and settings, and the shell's completion of it."""

import argparse
import inspect
import os
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from worker import __version__
from worker.config import commands
from worker.config.declare import REQUIRED, Options, Setting, settings_of, unknown_setting
from worker.config.load import GROUPS, SETTINGS, load_settings
from worker.config.settings import Settings
from worker.errors import UsageError


class Command(NamedTuple):
    options: type[Options]
    function: str  # in this package, and imported only when it is called


COMMANDS = {
    "demo": Command(commands.DemoOptions, "demo:demo"),
    "run": Command(commands.RunOptions, "services:run"),
    "classify": Command(commands.ClassifyOptions, "classify:classify"),
    "send": Command(commands.SendOptions, "topics:send"),
    "tail": Command(commands.TailOptions, "topics:tail"),
    "write-back": Command(commands.WriteBackOptions, "services:write_back"),
    "train": Command(commands.TrainOptions, "fitting:train"),
    "suggest": Command(commands.SuggestOptions, "fitting:suggest"),
    "learn": Command(commands.LearnOptions, "fitting:learn"),
    "rollback": Command(commands.RollbackOptions, "fitting:rollback"),
    "eval": Command(commands.EvalOptions, "fitting:evaluate"),
    "report": Command(commands.ReportOptions, "fitting:report"),
    "incidents": Command(commands.IncidentsOptions, "services:incidents"),
    "dlq": Command(commands.DlqOptions, "topics:dlq"),
    "doctor": Command(commands.DoctorOptions, "checks:doctor"),
    "status": Command(commands.StatusOptions, "checks:status"),
    "tune": Command(commands.TuneOptions, "sizing:tune"),
    "record": Command(commands.RecordOptions, "sizing:record"),
    "plan": Command(commands.PlanOptions, "sizing:plan"),
    "completion": Command(commands.CompletionOptions, "parser:completion"),
}
_KAFKA_TOOLS_FLAGS = {"--bootstrap-server": "--brokers", "--topic": "--input-topic"}
DLQ_ACTIONS: dict[str, type[Options]] = {
    "list": commands.ListOptions,
    "export": commands.ExportOptions,
    "replay": commands.ReplayOptions,
}


class Call(NamedTuple):
    command: str
    options: Options
    settings: Settings
    warnings: list[str]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Without the usage, which runs to a screenful."""
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")

    def format_help(self) -> str:
        _describe_flags(self)
        return super().format_help()


class Flag(argparse.Action):
    """Notes each use as it was typed. The declaration converts it later."""

    setting: Setting

    def __call__(self, _: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        spelled = f"{flag} {'(hidden)' if self.setting.secret else value}"
        if self.nargs == 0:
            value, spelled = flag == self.setting.flag, str(flag)
        vars(namespace).setdefault("uses", {}).setdefault(self.setting, []).append((value, spelled))

    def format_usage(self) -> str:
        return " | ".join(self.option_strings)


def parse(argv: Sequence[str], environment: Mapping[str, str] = os.environ) -> Call:
    parser = build_parser(argv[:1])
    if not argv:
        parser.exit(2, parser.format_help())
    args, extra = parser.parse_known_args(argv)
    uses: dict[Setting, list[tuple[Any, str]]] = getattr(args, "uses", {})
    if extra:
        may_be_secret = any(setting.secret for setting in uses)
        raise _unexpected(extra[0].partition("=")[0], args.command, args.options, may_be_secret)
    given = {
        setting.name: [value for value, _ in used] if setting.repeatable else used[-1][0]
        for setting, used in uses.items()
    }
    stated = {name: given.pop(name, None) for name in args.options.settings}
    config = getattr(args, "config", None)
    settings = load_settings(stated, environment, config, is_worker="shadow" in stated)
    return Call(args.command, args.options.of(given), settings, list(_overruled(uses)))


def build_parser(names: Collection[str] = COMMANDS) -> argparse.ArgumentParser:
    """For the named commands. If there is none, it only lists them all."""
    parser = _Parser(
        prog="ticket-worker",
        description="Classify a Kafka topic of support tickets with a transformer.",
        epilog="Start with `ticket-worker demo`. `ticket-worker COMMAND --help` has examples.",
    )
    parser.add_argument("--version", action="version", version=f"ticket-worker {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in [name for name in COMMANDS if name in names] or COMMANDS:
        options = COMMANDS[name].options
        command = _add_command(subparsers, name, options)
        if name in names and name == "dlq":
            actions = command.add_subparsers(dest="action", required=True, metavar="ACTION")
            for action, own in DLQ_ACTIONS.items():
                _add_arguments(_add_command(actions, action, own), own)
        elif name in names:
            _add_arguments(command, options)
    return parser


def _add_command(subparsers: Any, name: str, options: type[Options]) -> Any:
    summary, _, examples = inspect.cleandoc(options.__doc__ or "").partition("\n\n")
    return subparsers.add_parser(
        name,
        help=summary,
        description=summary,
        epilog=examples and f"examples:\n{textwrap.indent(examples, '  ')}",
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def _add_arguments(parser: argparse.ArgumentParser, options: type[Options]) -> None:
    parser.set_defaults(options=options)
    for option in settings_of(options).values():
        _add_flag(parser, option, can_negate=option.default is not False)
    if options.settings:
        text = "A TOML file of settings. Flags and TICKET_WORKER_* variables override it."
        parser.add_argument("--config", metavar="FILE", help=text)
    sections = {group: parser.add_argument_group(group.__doc__) for group in GROUPS.values()}
    for setting in (SETTINGS[name] for name in SETTINGS if name in options.settings):
        _add_flag(sections[setting.group], setting, can_negate=True)  # a file may have turned it on


def _add_flag(section: Any, setting: Setting, *, can_negate: bool) -> None:
    flags = list(filter(None, [setting.short_flag, setting.flag]))
    usual = "N" if setting.item_type in (int, float) else "NAME"
    details: dict[str, Any] = {"metavar": setting.metavar or "|".join(setting.choices) or usual}
    if setting.positional:
        flags, details["nargs"] = [setting.name], None if setting.default is REQUIRED else "?"
    elif setting.item_type is bool:
        flags, details = flags + [f"--no-{setting.flag[2:]}"] * can_negate, {"nargs": 0}
    else:
        details["required"] = setting.default is REQUIRED or setting.required
    section.add_argument(*flags, action=Flag, **details).setting = setting


def _describe_flags(parser: argparse.ArgumentParser) -> None:
    """Only when the help is wanted, so that other calls need not read it."""
    for flag in (action for action in parser._actions if isinstance(action, Flag)):
        text, default = flag.setting.help, flag.setting.shown_default
        if default not in ("", "false") and "Default:" not in text:
            text += f" Default: {default}."
        flag.help = text.replace("%", "%%") + " Repeatable." * flag.setting.repeatable


def _overruled(uses: Mapping[Setting, list[tuple[Any, str]]]) -> Iterator[str]:
    """A warning for each flag that takes one value and was given several."""
    for setting, used in uses.items():
        value, last = used[-1]
        earlier = {other: spelled for other, spelled in used if other != value}
        if earlier and not setting.repeatable:
            yield f"{last} overrules {' and '.join(earlier.values())}: the flag takes one value."


def _unexpected(word: str, command: str, options: type[Options], may_be_secret: bool) -> UsageError:
    known = SETTINGS | settings_of(options)
    flags = {setting.flag: name for name, setting in known.items() if not setting.positional}
    if may_be_secret and not word.startswith("--"):
        return UsageError(f"`{command}` got a word with no flag. Write a property as KEY=VALUE.")
    if word in flags or not word.startswith("-"):
        return UsageError(f"`{command}` does not take {word}. See ticket-worker {command} --help.")
    own = [flag for flag in flags if flags[flag] in (*options.settings, *settings_of(options))]
    if (ours := _KAFKA_TOOLS_FLAGS.get(word)) in own:
        return UsageError(f"Unknown setting {word}. Did you mean {ours}?")
    return unknown_setting(word, own)


def completion(options: commands.CompletionOptions, settings: Settings) -> None:
    import shtab

    paths = {"FILE": shtab.FILE, "DIR": shtab.DIRECTORY, "NAME[@REVISION]|DIR": shtab.DIRECTORY}
    _describe_values(parser := build_parser(), paths)
    print(shtab.complete(parser, options.shell))


def _describe_values(parser: argparse.ArgumentParser, paths: Mapping[str, Any]) -> None:
    """Paths and choices, which the placeholders in --help already spell out."""
    _describe_flags(parser)
    for action in parser._actions:
        placeholder = str(action.metavar or "")
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                _describe_values(command, paths)
        elif placeholder in paths:
            action.complete = paths[placeholder]  # type: ignore[attr-defined]
        else:
            action.choices = [word for word in placeholder.split("|") if word.islower()] or None
