"""The `fedpace` command. Heavy libraries load inside the commands that need them."""

import os
import signal
import sys
from collections import Counter
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated, NoReturn

import click
import typer
from typer.core import TyperCommand
from typing_extensions import override

from fedpace.cli import advice, consortium, data, network, results, runs, studies
from fedpace.common.console import err
from fedpace.common.environment import NO_SPINNING, reuse_freed_memory
from fedpace.common.errors import FedpaceError, InputError
from fedpace.common.model.backends import withhold_keras_extras


class _Command(TyperCommand):
    """A command that rejects a repeated flag, of which Click would keep only the last value."""

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        rest = super().parse_args(ctx, args)
        for option, count in Counter(given).items():
            if (
                count > 1
                and isinstance(option, click.Option)
                and not (option.multiple or option.is_flag)
            ):
                flag = max(option.opts, key=len)
                raise click.UsageError(f"{flag} takes one value, and is given {count} times.", ctx)
        return rest


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (
    runs.demo,
    data.prepare,
    data.inspect,
    advice.advise,
    runs.run,
    runs.resume,
    runs.replay,
    runs.check,
    results.predict,
    studies.study,
    studies.report,
    results.calibrate,
    network.server,
    network.client,
    network.compose,
    consortium.credentials,
    consortium.statistics,
    consortium.status,
    network.health,
):
    app.command(cls=_Command)(command)


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Federated learning with real stragglers. Start with `fedpace demo`."""
    if show_version or context.invoked_subcommand is None:
        print(f"fedpace {version('fedpace')}" if show_version else context.get_help())
        raise typer.Exit


def main() -> NoReturn:
    """Run the command that `sys.argv` names, and exit the process."""
    # `docker stop` and a closed terminal stop a run as cleanly as Ctrl-C, except under nohup.
    for signum in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, signal.default_int_handler)
    withhold_keras_extras()
    reuse_freed_memory()
    os.environ.update(NO_SPINNING | dict(os.environ))
    code = execute(sys.argv[1:])
    if worker_pool := sys.modules.get("fedpace.runs.worker_pool"):
        worker_pool.stop_resource_trackers()
    with suppress(OSError):
        sys.stdout.flush()
    # A normal exit would wait for any thread that is still inside a training step.
    os._exit(code)


def execute(arguments: list[str]) -> int:
    """Run a command in this process, print any error in one line, and return the exit code."""
    try:
        return app(arguments, prog_name="fedpace", standalone_mode=False) or 0
    except click.UsageError as error:
        hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        return _report(InputError(error.format_message() + hint))
    except FedpaceError as error:
        return _report(error)
    except OSError as error:
        return _report(FedpaceError(str(error)))
    except (click.Abort, KeyboardInterrupt):
        return 130


def _report(error: FedpaceError) -> int:
    err.print(f"error: {error}", style="red")
    return error.exit_code
