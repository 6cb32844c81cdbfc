"""Draws docs/probe.svg from a terminal's output: `script -qec COMMAND | python docs/picture.py`."""

import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

console = Console(record=True, width=80, force_terminal=True)
console.print("$ ncclauto probe --save env.sh", highlight=False)
console.print(Text.from_ansi(sys.stdin.read().replace("\r\n", "\n").rstrip()))
console.save_svg(str(Path(__file__).with_name("probe.svg")), title="A simulated machine")
