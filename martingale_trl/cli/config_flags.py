"""The flags of every command that takes a YAML file and fills a run folder."""

from argparse import ArgumentParser


def add_config_arguments(parser: ArgumentParser) -> None:
    """Adds `config`, `overrides` (for `read_config`), `redo` (for `run_stage`) and `dry_run`."""
    parser.add_argument(
        "config", metavar="X.yaml", help="the settings; its paths start from the working directory"
    )
    add_set_argument(parser)
    add_redo_argument(parser)
    parser.add_argument(
        "--dry_run", action="store_true", help="check settings, data, keys and servers, and count the work"
    )


def add_set_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        dest="overrides",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="replace a value of the file, as in --set output_dir=out; may be repeated",
    )


def add_redo_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--redo", action="store_true", help="after a changed setting, make again what depends on it"
    )
