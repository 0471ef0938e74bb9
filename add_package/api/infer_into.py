"""`infer_into`: inference from one array to another, neither of which need fit in memory.

The model is called on a deferred tensor that stands for the source. Each tile is then read from
the source only when its job is sent, and written to its place as soon as its result arrives.
"""

import contextlib
import logging
import math
import mmap
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from add_package import system, torch_compat
from add_package.api.casting import Cast
from add_package.api.wrapper import Distributed
from add_package.errors import BadOption, BadType, Error
from add_package.execution.context import Context
from add_package.execution.evaluation import device_of, note_where, request_for
from add_package.execution.exchange.band_passes import passes_for
from add_package.execution.feedback import TileTooLarge
from add_package.execution.graph_runner import smaller_placements
from add_package.planning.plan import Placement
from add_package.recording.deferred import is_pending, promise_of
from add_package.recording.pending_graph import PendingGraph
from add_package.recording.recorder import Recorder
from add_package.recording.scope import active_recorder
from add_package.tiling.graph import INPUT, Node, Shape
from add_package.tiling.partition import Request

log = logging.getLogger(__name__)

# A value up to this size may be in the master's memory, and a larger one goes to a temporary file.
# Any laptop can hold a few of this size, and only a value in memory can go to an op without a rule.
_SMALL_BYTES = 128 << 20
# A memmap's pages are released after this much has moved, which spares tiny tiles a system call.
_RELEASE_BYTES = 1 << 20


class _ArrayAsTensor:
    """Reads and writes regions of an array as if it were the tensor of `node`.

    The two may differ in their dtypes, and in how many leading axes of size 1 they have.
    """

    def __init__(self, array: Any, node: Node) -> None:
        self._array = array
        self.read_cast = Cast(node.dtype, "source")
        self.write_cast = Cast(array.dtype, "The model's result")
        # It is negative if the array has more axes than the tensor.
        self._added_axes = len(node.shape) - len(array.shape)
        self._unreleased_bytes = 0

    def __getitem__(self, region: tuple[slice, ...]) -> torch.Tensor:
        part = self._array[self._in_array(region)]
        if not isinstance(part, torch.Tensor):
            part = np.asarray(part)
            part = torch.from_numpy(part.astype(part.dtype.newbyteorder("=")))
        self._release_pages(part.nbytes)
        return self.read_cast(part).reshape([axis.stop - axis.start for axis in region])

    def __setitem__(self, region: tuple[slice, ...], part: torch.Tensor) -> None:
        place = self._in_array(region)
        part = part.reshape([axis.stop - axis.start for axis in place])
        self._array[place] = self.write_cast(part)
        self._release_pages(part.nbytes)

    def _in_array(self, region: tuple[slice, ...]) -> tuple[slice, ...]:
        return (slice(0, 1),) * -self._added_axes + region[max(self._added_axes, 0) :]

    def _release_pages(self, moved_bytes: int) -> None:
        """Releases a memmap's pages now and then. They would otherwise pile up in this process."""
        self._unreleased_bytes += moved_bytes
        if self._unreleased_bytes > _RELEASE_BYTES and isinstance(self._array, np.memmap):
            self._unreleased_bytes = 0
            if self._array.mode not in ("c", None):  # A copy-on-write map would lose its changes.
                system.release_pages(self._array._mmap)  # type: ignore[attr-defined]


def infer_into(fast: Distributed, source: Any, out: Any) -> None:
    """Computes `out[...] = fast(source)` without gradients, reading and writing tile by tile.

    Both have `shape`, `dtype` and NumPy's slicing, as a memmap, zarr and HDF5 do. Their axes are
    in the model's order; leading ones of size 1 may be left out.

    Values are never scaled. For an `out` of integers they are rounded to the nearest, and clamped
    to its range. A warning says where values did not fit.
    """
    if not isinstance(fast, Distributed) or fast._add_package.options.split == "none":
        raise BadType(
            "infer_into takes the result of ap.distribute, with a split that is not 'none'."
        )
    for name, array, method in (("source", source, "__getitem__"), ("out", out, "__setitem__")):
        if not all(hasattr(array, attribute) for attribute in ("shape", "dtype", method)):
            raise BadType(f"{name} is a {type(array).__name__}. Give an array, such as a memmap.")
    if not getattr(getattr(out, "flags", None), "writeable", True):
        raise BadOption("out is read-only. Open it with mode 'r+' or 'w+'.")
    if _may_overlap(source, out):
        raise BadOption(
            "out is source, and tiles read their neighbours' pixels. Use another array."
        )
    distribution = fast._add_package
    if reason := distribution.reason_to_stay():
        raise Error(f"The model cannot be cut into tiles, because {reason}.")
    context = distribution.new_context(_OutOfCoreContext, source=source, out=out)
    with torch.no_grad(), context.scratch_files:
        distribution.record(context, context.run, [distribution.model], {})
    distribution.last_run = context.report
    if isinstance(out, np.memmap):
        out.flush()
    for array in context.arrays:
        for warning in array.read_cast.warnings() + array.write_cast.warnings():
            log.warning("infer_into: %s", warning)


def _file_span(array: Any) -> tuple[int, int]:
    """Returns where a memmap's whole mapping begins and ends in its file."""
    return array.offset, array.offset - array.offset % mmap.ALLOCATIONGRANULARITY + len(array._mmap)


def _may_overlap(source: Any, out: Any) -> bool:
    """Returns whether two arrays share memory, or are two handles on one file or store."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        if source._mmap is not out._mmap and Path(source.filename).samefile(out.filename):
            starts, ends = zip(_file_span(source), _file_span(out), strict=True)
            return max(starts) < min(ends)
    if all(isinstance(array, torch.Tensor | np.ndarray) for array in (source, out)):
        with contextlib.suppress(TypeError, RuntimeError):
            return np.may_share_memory(np.asarray(source), np.asarray(out))
    for name in ("id", "store_path"):  # HDF5 has the first, and zarr the second.
        if hasattr(source, name) and hasattr(out, name):
            first, second = getattr(source, name), getattr(out, name)
            return bool(first == second) or (name == "store_path" and str(first) == str(second))
    return source is out


class _OutOfCoreContext(Context):
    """A call whose large values stay in arrays outside the master's memory."""

    def __init__(self, source: Any, out: Any, **context: Any) -> None:
        super().__init__(**context)
        self._source, self._out = source, out
        self.scratch_files = contextlib.ExitStack()
        # The user's arrays, whose casts tell afterwards which values did not fit.
        self.arrays: list[_ArrayAsTensor] = []
        # The copies that stand for views of one another, each with its version when it was made.
        self._aliases: list[tuple[torch.Tensor, int]] = []
        # The value that goes to `out`, once the model has returned it.
        self._result: int | None = None

    def run(self, model: torch.nn.Module) -> None:
        """Calls the model on the source, and writes its result. The recorder must be active."""
        recorder = active_recorder()
        result = model(self._deferred_source(recorder, model))
        if not isinstance(result, torch.Tensor):
            raise BadType(
                f"The model returns a {type(result).__name__}, and infer_into writes one tensor. "
                "Wrap the model in one that picks it."
            )
        if _without_leading_ones(result.shape) != _without_leading_ones(self._out.shape):
            shapes = tuple(self._out.shape), tuple(result.shape)
            raise BadOption("out has the shape {}, and the model's result {}.".format(*shapes))
        if is_pending(result) and not _is_only_written(result):
            result = result.clone()
        if is_pending(result):
            self._result = promise_of(result).value
            recorder.flush()
            self._result = None
        else:
            with recorder.standing_by():
                self._check_aliases()
                node = Node("", (), (), tuple(result.shape), result.dtype, False)
                self._as_tensor(self._out, node)[_whole(node.shape)] = result.cpu()

    def _as_tensor(self, array: Any, node: Node) -> _ArrayAsTensor:
        self.arrays.append(_ArrayAsTensor(array, node))
        return self.arrays[-1]

    def _deferred_source(self, recorder: Recorder, model: torch.nn.Module) -> torch.Tensor:
        """Returns a deferred tensor for the source, with the dtype and device of the weights."""
        weights = (weight for weight in model.parameters() if weight.is_floating_point())
        # A model without weights gets the default dtype, unless float32 would round the source.
        would_round = str(self._source.dtype).endswith(("64", "int32"))
        like = next(weights, torch.empty(0, dtype=torch.float64 if would_round else None))
        shape = _with_leading_axes(tuple(self._source.shape), model)
        node = Node(INPUT, (), (), shape, like.dtype, False)
        return recorder.placeholder(node, like.device, self._as_tensor(self._source, node))

    def evaluate(self, pending: PendingGraph, held: set[int]) -> dict[int, Any]:
        """Returns the small values as tensors, and the large ones as arrays for later runs."""
        graph, is_last = pending.graph, self._result is not None
        if pending.updates:
            raise BadOption("The model's BatchNorm is in training mode. Call model.eval() first.")
        bases = Counter(pending.bases.get(value, value) for value in held)
        aliases = {v for v in held if bases[pending.bases.get(v, v)] > 1 and not is_last}
        if any(graph[value].nbytes > _SMALL_BYTES for value in aliases):
            raise Error("The op above has no rule, and large views are held across it.")
        self._check_aliases()
        small = {v for v in held if graph[v].nbytes <= _SMALL_BYTES and v != self._result}
        known: dict[int, Any] = {value: leaf.tensor for value, leaf in pending.leaves.items()}
        known |= pending.placeholders
        if self._result is not None:
            known[self._result] = self._as_tensor(self._out, graph[self._result])
        # Once the model has returned, no later op can read a large value.
        wanted = held & {*small, self._result} if is_last else held
        if computed := {value for value in wanted if not graph[value].is_leaf}:
            request = request_for(self, pending, computed)
            request = request._replace(views=frozenset(), all_remote=True)
            placements = self.planner.choose(request, device_of(pending)).placements
            self._run_segments(pending, request, placements, known)
            note_where(self, pending, placements)

        values: dict[int, Any] = {value: known.get(value) for value in held}
        for value in (value for value in small if values[value] is not None):
            node, strides, device = graph[value], pending.strides[value], pending.devices[value]
            tensor = torch.empty_strided(node.shape, strides, dtype=node.dtype, device=device)
            values[value] = tensor.copy_(known[value][_whole(node.shape)])
        # These are detached, because the tensors are about to trade places with deferred ones.
        self._aliases += [(x := values[v].detach(), torch_compat.version(x)) for v in aliases]
        return values

    def _check_aliases(self) -> None:
        """Raises if one of the copies that stand for views has changed, and the others have not."""
        if any(torch_compat.version(tensor) != version for tensor, version in self._aliases):
            raise Error(
                "The model changes a view in place after an op that has no rule. Avoid that."
            )

    def _run_segments(
        self,
        pending: PendingGraph,
        request: Request,
        placements: Sequence[Placement],
        known: dict[int, Any],
    ) -> None:
        """Runs the segments in order, and adds the arrays that hold their outputs to `known`."""
        for placement in placements:
            program, origins = placement.segment.program, placement.segment.origins
            for value in (value for value in program.outputs if origins[value] not in known):
                scratch = _scratch(program.graph[value])
                known[origins[value]] = self.scratch_files.enter_context(scratch)
            leaves = {value: pending.leaves[origins[value]] for value in program.weights}
            weights = {value: leaf.snapshot for value, leaf in leaves.items() if leaf.snapshot}
            inputs = {value: known[origins[value]] for value in program.inputs}
            outputs = {value: known[origins[value]] for value in program.outputs}
            try:
                passes_for(self, placement, weights).forward(inputs, {}, outputs)
            except TileTooLarge:
                smaller = smaller_placements(self, request, placement.segment, torch.device("cpu"))
                self._run_segments(pending, request, smaller, known)


def _is_only_written(result: torch.Tensor) -> bool:
    """Returns whether an op computes it, and none reads it and so finds it rounded in `out`."""
    graph, value = promise_of(result).graph, promise_of(result).value
    return not graph[value].is_leaf and not any(value in node.args for node in graph)


@contextlib.contextmanager
def _scratch(node: Node) -> Iterator[Any]:
    """Makes room for a value between two runs: in a temporary file, unless it is small."""
    if node.nbytes <= _SMALL_BYTES:
        yield torch.empty(node.shape, dtype=node.dtype, device="cpu")
        return
    dtype = torch.float32 if node.dtype == torch.bfloat16 else node.dtype
    with tempfile.TemporaryFile(prefix="add-package-") as file:
        system.reserve(file, math.prod(node.shape) * dtype.itemsize)
        array = np.memmap(file, torch.empty(0, dtype=dtype).numpy().dtype, "r+", shape=node.shape)
        yield _ArrayAsTensor(array, node)


def _with_leading_axes(shape: Shape, model: torch.nn.Module) -> Shape:
    """Adds the axes that the model's first convolution would need, if the channels then match."""
    layers = (m for m in model.modules() if hasattr(m, "kernel_size") and hasattr(m, "in_channels"))
    first: Any = next(layers, None)
    rank = 2 + len(first.kernel_size) if first else 4
    full = (1,) * (rank - len(shape)) + shape
    fits = full[1] == first.in_channels if first else len(shape) == 2 and not [*model.parameters()]
    return full if fits else shape


def _whole(shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(0, size) for size in shape)


def _without_leading_ones(shape: Sequence[int]) -> Shape:
    return tuple(shape[next((i for i, size in enumerate(shape) if size != 1), len(shape)) :])
