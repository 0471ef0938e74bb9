"""The lines of `explain` that say how many bytes travel in each direction, and what causes them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from add_package.planning.plan import Placement
from add_package.reporting.sizes import readable_size

_OUT, _BACK, _ACROSS = "To the workers", "To the master", "Between the workers"
# The input is called compressed if less than this share of it is left.
_WORTH_TELLING = 0.9


def traffic_lines(runs: Sequence[Placement]) -> Iterator[str]:
    """Yields a line for each direction in which anything travels. `runs` are in their order."""
    totals: dict[str, Counter[str]] = {_OUT: Counter(), _BACK: Counter(), _ACROSS: Counter()}
    for run in runs:
        for direction, cause, nbytes in _causes(run, run is runs[0], run is runs[-1]):
            totals[direction][cause] += round(nbytes)
    for direction, causes in totals.items():
        if parts := [f"{readable_size(n)} of {cause}" for cause, n in causes.most_common() if n]:
            yield f"  {direction}: {', '.join(parts)}."


def _causes(run: Placement, is_first: bool, is_last: bool) -> Iterator[tuple[str, str, float]]:
    assert run.forecast
    traffic, size = run.forecast.traffic, run.forecast.footprint
    between = "activations between runs of layers"
    left = run.forecast.input_share
    given = "compressed input" if left < _WORTH_TELLING else "input"
    yield _OUT, given if is_first else between, (traffic.inputs - traffic.halos) * left
    yield _OUT, "halos that tiles compute again", traffic.halos * left
    yield _BACK, "output" if is_last else between, traffic.outputs
    yield _OUT, "gradients of activations", traffic.output_gradients
    yield _BACK, "gradients of activations", traffic.input_gradients
    yield _ACROSS, "borders and statistics", traffic.borders
    # The footprint is one tile's, and a tile of a channel split has only its own filters.
    shares = len(run.segment.program.tiles) if run.segment.split == "channel" else 1
    senders = max(shares, len(run.forecast.tiles))
    yield _OUT, "weights in the first call", (size.weights - size.trained) * shares
    yield _OUT, "trained weights", size.trained * shares
    yield _BACK, "gradients of weights", size.trained * senders
