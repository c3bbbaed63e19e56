"""The `stm` command. Its modules import torch lazily, to keep `--help` fast."""

from typing import Any

import typer
from typer.core import TyperGroup

from stm.cli import cluster, deblur, degrade, demo, denoise, evaluate, info, inpaint, train, upscale
from stm.cli.terminal import INPUT_ERRORS, print_error


class _ErrorReportingGroup(TyperGroup):
    """Reports input errors as one line on stderr, with a non-zero exit code."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # as in `stm info | head -1`, which typer ends quietly
        except typer.BadParameter as error:
            print_error(" ".join(error.format_message().split()))
            raise typer.Exit(2) from error
        except INPUT_ERRORS as error:
            print_error(error)
            raise typer.Exit(1) from error


app = typer.Typer(
    cls=_ErrorReportingGroup,
    help="Restore images with Student-t and Gaussian mixtures, cluster tables, and train such mixtures.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    denoise.denoise,
    deblur.deblur,
    upscale.upscale,
    inpaint.inpaint,
    cluster.cluster,
    train.train,
    degrade.degrade,
    evaluate.evaluate,
    info.info,
    demo.demo,
):
    app.command()(command)


def main() -> None:
    app(prog_name="stm")
