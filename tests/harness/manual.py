"""The scripts and commands that a page of the manual shows."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Page:
    def __init__(self, path):
        text = (ROOT / path).read_text()
        self._blocks = re.findall(r"^```(?:sh|python)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)

    def files(self):
        """The blocks whose first comment is a file's name, by that name."""
        named = (re.match(r"(?:#!.*\n)?# (\w+\.(?:sh|py))\n", block) for block in self._blocks)
        return {match[1]: match.string for match in named if match}

    def write_files(self, folder):
        for name, text in self.files().items():
            (folder / name).write_text(text)

    def command(self, start):
        """The words of the only command that starts so."""
        lines = (line for block in self._blocks for line in block.splitlines())
        [line] = (line for line in lines if line.startswith(start))
        return shlex.split(line, comments=True)
