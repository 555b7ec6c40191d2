"""Merge flags, environment variables and a TOML file, in that order of precedence."""

import logging
import re
import tomllib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from worker.config.declare import ENV_PREFIX, Setting, converted, settings_of, unknown_setting
from worker.config.settings import KafkaSettings, Settings
from worker.errors import UsageError

CONFIG_VARIABLE = ENV_PREFIX + "CONFIG"
GROUPS: dict[str, Any] = {f.name: f.type for f in fields(Settings) if is_dataclass(f.type)}
SETTINGS: dict[str, Setting] = {
    name: setting for group in GROUPS.values() for name, setting in settings_of(group).items()
}

# Kubernetes describes each Service in variables, and ours are named like the project.
_LINK_NAME = re.compile(r"_(SERVICE_(HOST|PORT(_\w+)?)|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)$")
_LINK_ADDRESS = re.compile(r"(tcp|udp|sctp)://(?:[\d.]+|\[[\da-f:.]+\]):(\d+)")

_NO_COPIES: dict[str, Any] = {"route": (), "review_topic": None}

_log = logging.getLogger("worker")


def load_settings(
    given: Mapping[str, Any],
    environment: Mapping[str, str] | None = None,
    config_path: str | None = None,
    *,
    is_worker: bool = True,
) -> Settings:
    """Settings from `given` (by name, raw or typed), then the environment, then the file."""
    environment = environment or {}
    config_path = config_path or environment.get(CONFIG_VARIABLE)
    layers = [
        _from_file(Path(config_path)) if config_path else {},
        _from_environment(environment),
        converted(given, SETTINGS),
    ]
    values: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            _override(values, name, value)
    if is_worker and "shadow" not in values:
        values |= apart_from_live(*layers)
    groups = {
        name: group(**{f.name: values[f.name] for f in fields(group) if f.name in values})
        for name, group in GROUPS.items()
    }
    settings = Settings(**groups, config_file=config_path, stated=frozenset(values))
    return as_shadow(settings) if settings.run.shadow else settings


def _override(values: dict[str, Any], name: str, value: Any) -> None:
    if SETTINGS[name].merged:
        keys = set(map(_key_of, value))
        value = (*(item for item in values.get(name, ()) if _key_of(item) not in keys), *value)
    values[name] = value


def _key_of(item: str) -> str:
    return re.split("[=:]", item)[0].strip()


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    by_variable = {setting.variable: setting for setting in SETTINGS.values()}
    values = {}
    for variable, raw in environment.items():
        if not variable.startswith(ENV_PREFIX) or variable == CONFIG_VARIABLE or not raw:
            continue
        if variable.endswith("_PORT") and (address := _LINK_ADDRESS.fullmatch(raw)):
            # Kubernetes always repeats the address under a longer name.
            twin = f"{variable}_{address[2]}_{address[1].upper()}"
            if variable in by_variable and environment.get(twin) != raw:
                _log.warning("Ignoring %s=%s: it takes a number, not an address.", variable, raw)
            continue
        if variable not in by_variable:
            if _LINK_NAME.search(variable):
                continue
            raise unknown_setting(variable, by_variable, " in the environment")
        values[by_variable[variable].name] = by_variable[variable].convert(raw, variable)
    return values


def read_text(path: Path, described: str) -> str:
    """A file of settings, also as Windows saves it."""
    try:
        content = path.read_bytes()
        utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
        return content.decode("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {described}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UsageError(
            f"Cannot read {described}: it is not UTF-8 at byte {error.start}. Save it as UTF-8."
        ) from None


def _from_file(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path, f"the config file {path}"))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    values: dict[str, Any] = {}
    for key, raw in table.items():
        setting = SETTINGS.get(key.replace("-", "_"))
        if setting is None:
            raise unknown_setting(key, SETTINGS, f" in {path}")
        if setting.name in values and not setting.merged:
            _log.warning("%s spells %s in two ways. Using the last, %s.", path, setting.name, key)
        value = setting.convert(raw, f"{key} in {path}")
        _override(values, setting.name, value)
    return values


def as_shadow(settings: Settings) -> Settings:
    """A trial reads the live workers' settings, and must keep out of their topics."""
    live, name = settings.kafka, settings.run.shadow
    output = f"{live.output_topic}.{name}"
    if output in (*settings.input_topics, *live.written_topics):
        raise UsageError(f"--shadow {name} would write to the live topic {output}. Rename it.")
    own = replace(live, group=f"{live.group}.{name}", output_topic=output, **_NO_COPIES)
    return replace(settings, kafka=replace(own, is_trial=True, writes_dead_letters=False))


def apart_from_live(
    file: Mapping[str, Any], environment: Mapping[str, Any], call: Mapping[str, Any]
) -> dict[str, Any]:
    """What a second group does not inherit. Routes belong to the group that is stated with them."""
    if "group" in call:
        live, own = {**file, **environment}, call
    else:
        live, own = {**file}, {**environment, **call}
    new_group, new_input, new_output = (
        name in own and own[name] != live.get(name, getattr(KafkaSettings, name))
        for name in ("group", "input_topic", "output_topic")
    )
    ends = "until" in own
    if not (new_group and (ends or new_output)):
        return {}
    dropped = {name: _NO_COPIES[name] for name in _NO_COPIES if name in live and name not in own}
    if "group" not in live:  # so this may be the only group, whose routes are kept in a file
        if new_input or not dropped or not (ends or own is call):
            return {}
        if not ends:
            raise UsageError(
                "The routes come from the file or the environment, and --group and --output-topic "
                "do not. For a trial, use --shadow NAME in place of those two. For a live worker, "
                "state the group where the routes are."
            )
    if ends and new_output and not new_input and "dlq_topic" not in own:
        dropped["writes_dead_letters"] = False  # they would repeat the live group's
    return dropped | {"is_trial": True} if dropped else {}
