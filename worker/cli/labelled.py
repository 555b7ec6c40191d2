"""What `train`, `eval` and `suggest` share: a file of labelled tickets."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any

from worker.reports.terminal import one_line


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="JSON Lines, JSON, CSV, TSV or xlsx. `-` is standard input."
    )
    parser.add_argument(
        "--label-field",
        action=_LabelField,
        default="label",
        metavar="PATH",
        help="The column or dotted path that holds a ticket's class. Repeat it for several heads. "
        "Default: label, or in `eval` and `suggest` the model's own.",
    )


def label_fields(args: argparse.Namespace) -> tuple[str, ...]:
    return (args.label_field,) if isinstance(args.label_field, str) else args.label_field


def named_label_fields(args: argparse.Namespace) -> tuple[str, ...] | None:
    return None if isinstance(args.label_field, str) else label_fields(args)


class _LabelField(argparse.Action):
    """As `append`, but the first use replaces the default."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        earlier = () if isinstance(namespace.label_field, str) else namespace.label_field
        namespace.label_field = (*earlier, values)


def warn(lines: Iterable[str]) -> None:
    for line in lines:
        print(one_line(line, 1000), file=sys.stderr)
