"""Writes the command that starts a named Python on a host, so that its path stays text.

sshd hands each command to the user's shell, and no way of quoting suits all of those. So the shell
is asked what it is, unless the path needs no quoting anywhere.
"""

import re
import shlex
from collections.abc import Callable

# Only cmd expands the first word, and only PowerShell knows the second.
_QUESTION = "echo %OS% $ShellId"
# This runs one line of standard input. It means the same in sh, bash, zsh, fish and csh.
_RUN_INPUT_LINE = "sh -c 'IFS=;set -f;read -r line;eval $line'"


def python_command(python: str, arguments: str, ask: Callable[[str], str]) -> tuple[str, bytes]:
    """Returns the command line, and the bytes that must come first on its standard input.

    `arguments` must mean the same in every shell. `ask` returns the output of a command on the
    host.
    """
    path = re.sub(r"^~(?=[/\\])", ".", python)  # A session starts in the home folder.
    if re.fullmatch(r"[\w./:+-]+|py -[\d.]+", path):
        return f"{path} {arguments}", b""
    answer = ask(_QUESTION).split()
    if "Microsoft.PowerShell" in answer:
        # PowerShell takes typographic quotes for plain ones.
        doubled = re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", path)
        return f"& '{doubled}' {arguments}", b""
    if "Windows_NT" in answer:
        return f"{_quote_for_cmd(path)} {arguments}", b""
    if not re.search(r'[$`"\\!%]', path):
        return f'"{path}" {arguments}', b""
    return _RUN_INPUT_LINE, f"exec {shlex.quote(path)} {arguments}\n".encode()


def _quote_for_cmd(path: str) -> str:
    """Quotes a path for cmd, which expands %NAME% even between quotes, so % goes outside them."""
    if re.fullmatch(r"[\w./\\:+-]+", path):
        return path
    # No path on Windows has a double quote, and one would end ours.
    return '"' + path.replace('"', "").replace("%", '"^%"') + '"'
