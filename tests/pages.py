"""Run the examples in a page of the manual."""

import re
import shlex
import subprocess
import sys

from stm.cli import app


def run_examples(page):
    """Run the Python and console blocks of `page` in the working directory, and return their namespace."""
    text, namespace = page.read_text(encoding="utf-8"), {}
    for language, block in re.findall(r"^```(python|console)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(compile(block, str(page), "exec"), namespace)
        else:
            for line in re.findall(r"^\$ (.*)", block, re.MULTILINE):
                run_command(line)
    return namespace


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "python":
        subprocess.run([sys.executable, *arguments], check=True)
    else:
        assert program == "stm" and not app(arguments, standalone_mode=False), line
