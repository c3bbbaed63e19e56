"""Results go to stdout, errors and progress to stderr. Text is never parsed as markup."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import typer

INPUT_ERRORS = (ValueError, TypeError, OSError, FloatingPointError, MemoryError)
_MAX_TABLE_WIDTH = 2**16  # Columns. Rows are never wrapped or truncated, since scripts parse them.
_OPTION_NAMES = {"n_components": "components", "paired": "low"}  # Library parameters with other option names.


def print_result(line: str) -> None:
    typer.echo(_escape_text(line))


def print_warning(line: str) -> None:
    typer.echo(_escape_text(line), err=True)


def print_error(error: Exception | str) -> None:
    message = error if isinstance(error, str) else _translate_parameter_names(str(error))
    print_warning(f"error: {message or type(error).__name__}")


def _translate_parameter_names(message: str) -> str:
    """Replace library parameter names such as `max_iter` with option names such as --max-iter.

    Only a message that starts with a parameter name is translated. Others may quote a file name.
    """
    if not re.match(r"`[a-z_]+` ", message):
        return message
    return re.sub(
        r"`([a-z_]+)`", lambda name: "--" + _OPTION_NAMES.get(name[1], name[1].replace("_", "-")), message
    )


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_warning(record.getMessage())


@contextmanager
def forward_log_messages(name: str) -> Iterator[None]:
    """Print the INFO and higher records of the logger `name` to stderr."""
    logger, handler = logging.getLogger(name), _StderrHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print left-aligned columns. Cells are `Text`, so rich interprets no markup or emoji codes in them."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_escape_text(cell)) for cell in row))
    console = Console(width=_MAX_TABLE_WIDTH)
    for line in console.render_lines(table, console.options.update_width(_MAX_TABLE_WIDTH), pad=False):
        typer.echo("".join(segment.text for segment in line).rstrip())


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


@contextmanager
def show_progress(label: str, enabled: bool = True) -> Iterator[Callable[..., None]]:
    """Yield `update(fraction, status="")` for a transient progress bar, shown only on a terminal."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (enabled and console.is_terminal),
    ) as bar:
        task = bar.add_task(_escape_text(label), total=1, status="")
        yield lambda fraction, status="": bar.update(task, completed=fraction, status=status)


def _escape_text(text: str) -> str:
    """Escape line breaks, control characters and undecodable bytes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
