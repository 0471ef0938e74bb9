"""Shows `last_run` in a notebook: its figures, and a row with a timeline for each worker.

Styles are inline and text takes the notebook's own colour, so that it suits any theme.
"""

from collections import defaultdict
from html import escape
from itertools import groupby

from add_package.reporting.trace import COMPUTE, MASTER, Slice

# These are the dashboard's colours.
_COMPUTING, _TRANSFERRING, _WAITING = "#2f7fd1", "#e69f00", "#8883"
# The width of a timeline, which leaves room for the other columns in a notebook cell.
_PIXELS = 360


def as_html(lines: list[str], jobs_by_worker: dict[str, int], slices: list[Slice]) -> str:
    """Returns the report's lines, and a table of the workers if any had a job."""
    headline, *rest = map(escape, lines)
    text = "<br>".join([f"<b>{headline}</b>", *rest])
    if not jobs_by_worker:
        return f"<div>{text}</div>"
    computing: dict[str, list[Slice]] = defaultdict(list)
    transferring: dict[str, list[Slice]] = defaultdict(list)
    for part in slices:
        if part.process != MASTER:
            (computing if part.track == COMPUTE else transferring)[part.process].append(part)
    seconds = max((part.end for part in slices), default=0) or 1
    rows = [
        f"<tr><td>{escape(name)}</td><td>{jobs}</td>"
        f"<td>{_total(computing[name])}</td><td>{_total(transferring[name])}</td>"
        f"<td>{_timeline(computing[name], transferring[name], seconds)}</td></tr>"
        for name, jobs in sorted(jobs_by_worker.items())
    ]
    titles = [
        "Worker",
        "Jobs",
        f'<span style="color:{_COMPUTING}">&#9632;</span> Computing',
        f'<span style="color:{_TRANSFERRING}">&#9632;</span> Transferring',
        f"From 0 to {seconds:.3f} s",
    ]
    head = "".join(f"<th>{title}</th>" for title in titles)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"
    return f"<div>{text}{table}</div>"


def _total(parts: list[Slice]) -> str:
    return f"{sum(part.end - part.start for part in parts):.3f} s"


def _timeline(computing: list[Slice], transferring: list[Slice], seconds: float) -> str:
    """Draws a timeline as one CSS gradient, whose size does not grow with the number of jobs."""
    colours = [_WAITING] * _PIXELS
    for colour, parts in ((_TRANSFERRING, transferring), (_COMPUTING, computing)):
        for part in parts:
            first, last = (round(moment / seconds * _PIXELS) for moment in (part.start, part.end))
            colours[first:last] = [colour] * (last - first)
    stops, end = [], 0
    for colour, pixels in groupby(colours[:_PIXELS]):
        start, end = end, end + len(list(pixels))
        stops.append(f"{colour} {start}px {end}px")
    background = f"linear-gradient(to right,{','.join(stops)})"
    return f'<div style="width:{_PIXELS}px;height:14px;background:{background}"></div>'
