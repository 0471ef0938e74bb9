"""`infer_into`: inference from one array to others, none of which need fit in memory."""

import logging
from typing import Any

import numpy as np
import torch

from add_package.api.arrays.axes import ModelOrder, NamedAxes
from add_package.api.arrays.checks import check_arrays
from add_package.api.arrays.context import OutOfCoreContext
from add_package.api.arrays.outputs import arrays_in, paired
from add_package.api.arrays.read_cache import cached_reads
from add_package.api.arrays.rehearsal import Rehearsal, can_rehearse
from add_package.api.arrays.views import OutView, SourceView
from add_package.api.distribution import Distribution
from add_package.api.wrapper import Distributed, takes_in_place_models
from add_package.errors import BadOption, BadType, Error
from add_package.recording.scope import active_recorder
from add_package.tiling.graph import INPUT, Node

log = logging.getLogger(__name__)


@takes_in_place_models
def infer_into(fast: Distributed, source: Any, out: Any, *, axes: str | None = None) -> None:
    """Computes `out[...] = fast(source)` without gradients, reading and writing tile by tile.

    An array has `shape`, `dtype` and NumPy's slicing, as a memmap, zarr and HDF5 do. For a model
    that returns a tuple or a dict, `out` is one too. The outputs that it lacks are not computed.

    `axes` names the axes of all the arrays, as in "HWC" or "ZYXC". Without it they are in the
    model's order, and leading ones of size 1 may be left out.

    Values are never scaled. For an `out` of integers they are rounded to the nearest, and clamped
    to its range. A warning says where values did not fit.
    """
    if not isinstance(fast, Distributed) or fast._add_package.options.split == "none":
        raise BadType(
            "infer_into takes the result of ap.distribute, with a split that is not 'none'."
        )
    check_arrays(source, out)
    distribution = fast._add_package
    model, shape = distribution.model, tuple(source.shape)
    order = ModelOrder(shape, model) if axes is None else NamedAxes(axes, shape, model, out)
    if reason := distribution.reason_to_stay():
        raise Error(f"The model cannot be cut into tiles, because {reason}.")
    with torch.no_grad(), cached_reads(source) as reader:
        inference = _Inference(distribution, order, reader, source.dtype, out)
        inference.run()
    for _, array in arrays_in(out):
        if isinstance(array, np.memmap):
            array.flush()
    for warning in inference.warnings():
        log.warning("infer_into: %s", warning)


class _Inference:
    """Calls the model on the source, checks `out` against its result, and has that written."""

    def __init__(
        self,
        distribution: Distribution,
        axes: ModelOrder | NamedAxes,
        source: Any,
        source_dtype: Any,
        out: Any,
    ) -> None:
        self._distribution, self._axes, self._out = distribution, axes, out
        weights = (w for w in distribution.model.parameters() if w.is_floating_point())
        # A model without weights gets the default dtype, unless float32 would round the source.
        would_round = str(source_dtype).endswith(("64", "int32"))
        like = next(weights, torch.empty(0, dtype=torch.float64 if would_round else None))
        self._node = Node(INPUT, (), (), axes.source.shape, like.dtype, False)
        self._device = like.device
        self._source = SourceView(source, axes.source.dims, like.dtype, distribution.options.wire)
        self._outs: list[OutView] = []
        # What the latest call of the model has shown to be wrong with the arguments.
        self._refusal: Error | None = None

    def run(self) -> None:
        """Calls the model once, or twice if it needs values before it returns. See `Rehearsal`."""
        refusals = []
        for is_noisy in (False, True) if can_rehearse(self._distribution.model) else ():
            rehearsal = Rehearsal(self._distribution.model, is_noisy=is_noisy)
            try:
                self._record(rehearsal)
            except Exception:
                # An error that made-up values may have caused is left for the real call to raise.
                if not rehearsal.has_made_up_values:
                    raise
            finally:
                if rehearsal.has_made_up_values:
                    rehearsal.restore()
            if not rehearsal.has_made_up_values:
                return
            if not self._refusal:
                break
            # A shape may depend on the values, so other ones must confirm the refusal.
            if str(self._refusal) in refusals:
                raise self._refusal
            refusals.append(str(self._refusal))
        self._record(None)

    def warnings(self) -> list[str]:
        """Says which values did not fit their dtypes."""
        casts = [self._source.cast, *(out.cast for out in self._outs)]
        return [warning for cast in casts for warning in cast.warnings()]

    def _record(self, rehearsal: Rehearsal | None) -> None:
        context = self._distribution.new_context(OutOfCoreContext, rehearsal=rehearsal)
        self._refusal = None

        def call() -> None:
            self._send(self._result(), context)
            if not (rehearsal and rehearsal.has_made_up_values):
                context.finish()
                self._distribution.last_run = context.report

        self._distribution.record(context, call, [], {})

    def _result(self) -> Any:
        """Returns what the model makes of a deferred tensor for the source."""
        try:
            return self._distribution.model(
                active_recorder().placeholder(self._node, self._device, self._source)
            )
        except Exception as error:
            if misfit := self._axes.misfit(error):
                self._refusal = misfit
                raise misfit from error
            raise

    def _send(self, result: Any, context: OutOfCoreContext) -> None:
        """Tells the context where each tensor of the result goes, or raises if `out` misfits."""
        self._outs = []
        try:
            for name, array, tensor in paired(self._out, result):
                dims = self._axes.of_out(name, tuple(array.shape), tuple(tensor.shape))
                subject = "The model's result" + ("" if name == "out" else f" for {name}")
                self._outs.append(OutView(array, dims, subject))
                context.send(tensor, self._outs[-1])
        except (BadOption, BadType) as refusal:
            self._refusal = refusal
            raise
