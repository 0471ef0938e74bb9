"""Writes a benchmark's rows as JSON, CSV and a bar chart, anew after every row."""

import csv
import io
import json
import platform
from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import torch

from add_package import __version__
from add_package.errors import BadOption

_FORMAT_VERSION = 1
Row = dict[str, Any]


class BenchResults:
    """The folder with one benchmark's results. A row has at least `work` and `speedup`."""

    def __init__(
        self,
        folder: Path,
        label: Callable[[Row], str],
        *,
        baseline: str = "plain PyTorch",
        **facts: Any,
    ) -> None:
        """The chart names a row's bar by `label`, and its 1x `baseline`. `facts` go to the JSON."""
        self._folder, self._label, self._baseline = folder, label, baseline
        self.rows: list[Row] = []
        self.document = {
            "version": _FORMAT_VERSION,
            "add_package": __version__,
            "torch": str(torch.__version__),
            "system": platform.platform(),
            **facts,
            "rows": self.rows,
        }
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._write("results.tmp", "").unlink()
        except OSError as error:
            problem = f"Cannot write to {folder}: {error.strerror}. Choose another."
            raise BadOption(problem) from None

    def add(self, row: Row) -> None:
        """Adds a row and writes all three files, so that an interrupted benchmark keeps it."""
        self.rows.append(row)
        table = io.StringIO()
        columns = ["version", *dict.fromkeys(name for row in self.rows for name in row)]
        writer = csv.DictWriter(table, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows({"version": _FORMAT_VERSION, **row} for row in self.rows)
        self._write("results.json", json.dumps(self.document, indent=1) + "\n")
        self._write("results.csv", table.getvalue())
        timed = [row for row in self.rows if row.get("speedup")]
        self._write("speedup.svg", _bar_chart(timed, self._label, self._baseline))

    def _write(self, name: str, text: str) -> Path:
        """Writes a file whole or not at all, even under Ctrl-C."""
        partial = self._folder / f".{name}"
        partial.write_text(text, "utf-8")
        return partial.replace(self._folder / name)


def _bar_chart(rows: Sequence[Row], label: Callable[[Row], str], baseline: str) -> str:
    """Draws each row's speed-up as SVG, grouped by workload, with a dashed line at 1x."""
    left, width, line = 230, 420, 18  # The pixels of the labels, the longest bar, and one row.
    scale = width / max([1, *(row["speedup"] for row in rows)])
    parts = [f'<text x="10" y="20">Speed against {escape(baseline)}</text>']
    y, work = 30, None
    for row in rows:
        if row["work"] != work:
            work, y = row["work"], y + line + 8
            parts.append(f'<text x="10" y="{y}" font-weight="bold">{escape(work)}</text>')
        y, length = y + line, row["speedup"] * scale
        colour = "#9aa5b1" if row.get("is_peer") else "#2f6fde"
        parts += [
            f'<text x="{left - 8}" y="{y}" text-anchor="end">{escape(label(row))}</text>',
            f'<rect x="{left}" y="{y - 11}" width="{length:.1f}" height="13" fill="{colour}"/>',
            f'<text x="{left + length + 5:.1f}" y="{y}">{row["speedup"]:.2f}x</text>',
            f'<path d="M{left + scale:.1f} {y - 13}v{line}" stroke="#222" stroke-dasharray="2"/>',
        ]
    size = f'width="{left + width + 60}" height="{y + 14}"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="font: 12px sans-serif">'
    return "\n".join([svg, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
