"""One batch of Keras's `fit` as a training step, and its metrics as values that add up."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from add_package import torch_compat
from add_package.errors import BadOption
from add_package.training.keras_optimizer import KerasOptimizer


class KerasStep:
    """Returns a batch's logs, and what it has added to the variables of the model's metrics.

    Those are sums, which is also how Keras merges the metrics of several devices.
    """

    def __init__(self, model: Any, class_weight: dict[int, float] | None) -> None:
        self.model, self._class_weight = model, class_weight
        self.optimizer = KerasOptimizer(model)
        self.scheduler = self.optimizer.scheduler()
        # `counters` finds that this counts steps, and makes it follow the run's position.
        self.progress = {"iterations": self.optimizer.iterations}

    def __call__(self, batch: Any) -> tuple[dict[str, Any], torch.Tensor]:
        variables = [variable.value.data for variable in self.model.metrics_variables]
        for tensor in variables:
            tensor.zero_()
        batch = prepared(batch, self._class_weight)
        logs = self.optimizer.step(
            lambda: self.model.train_step(batch), self.progress["iterations"]
        )
        self.progress["iterations"] += 1
        if self.scheduler:
            self.scheduler.step()
        sums = torch.cat([torch.zeros(0), *(tensor.flatten().cpu() for tensor in variables)])
        # The logs of Keras's own step follow from the sums. The loss is for the progress bar.
        return {"loss": float(logs["loss"])} if _has_usual_step(self.model) else logs or {}, sums


def _has_usual_step(model: Any) -> bool:
    """Says whether the model's `train_step` is Keras's own, and not the user's."""
    return type(model).train_step.__module__.startswith("keras.")


def epoch_logs(
    model: Any, results: Sequence[tuple[dict[str, Any], torch.Tensor]]
) -> dict[str, Any]:
    """Gives the model's metrics the sums of all batches, and returns the epoch's logs.

    Where a `train_step` of the user's logs something else than the metrics, that is averaged.
    """
    variables = [variable.value.data for variable in model.metrics_variables]
    total = torch.stack([sums.cpu().double() for _, sums in results]).sum(0)
    for tensor, values in zip(variables, total.split([t.numel() for t in variables]), strict=True):
        tensor.copy_(values.view(tensor.shape))
    metrics, names = model.get_metrics_result(), results[0][0].keys()
    if _has_usual_step(model) or names == metrics.keys():
        return dict(metrics)
    return {name: float(numpy.mean([float(logs[name]) for logs, _ in results])) for name in names}


def prepared(batch: Any, class_weight: dict[int, float] | None) -> Any:
    """Returns a batch as `train_step` takes it: tensors, with weights for their classes."""
    keras = sys.modules["keras"]

    def convert(item: Any) -> Any:
        if item is None:
            return None
        is_float = isinstance(item, numpy.ndarray) and item.dtype.kind == "f"
        return keras.ops.convert_to_tensor(item, keras.config.floatx() if is_float else None)

    parts = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    parts = torch_compat.tree_map(convert, parts, None)
    if not class_weight:
        return parts
    if len(parts) != 2 or not torch.is_tensor(y := parts[1]):
        raise BadOption("class_weight needs batches of (x, y), with one y and no sample_weight.")
    classes = y.argmax(-1) if y.dim() > 1 and y.shape[-1] > 1 else y.reshape(len(y), -1).squeeze(1)
    weights = torch.ones_like(classes, dtype=torch.float32)
    for label, weight in class_weight.items():
        weights[classes.float().round() == int(label)] = float(weight)
    return *parts, weights
