"""`keras_fit`: Keras's loop over epochs, in which each epoch is trained by averaged copies."""

import inspect
import sys
from concurrent.futures import Executor
from types import SimpleNamespace
from typing import Any

from add_package.api.backends import refuse_other_backends
from add_package.api.wrapper import unwrap
from add_package.errors import BadOption, BadType, kind_of
from add_package.replication.arguments import check_cluster
from add_package.replication.warning_log import WarningLog
from add_package.training import keras_data
from add_package.training.coordinator.metrics import EpochMetrics, first_number
from add_package.training.epoch import Call, run_epoch
from add_package.training.keras_data import KerasData
from add_package.training.keras_step import KerasStep, epoch_logs, prepared
from add_package.training.train_step import TrainStep

_CALL = Call("keras_fit", subject="The model", loss_of=first_number, unit="batches")
_BATCH_METHODS = "on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"


def keras_fit(model: Any, *args: Any, cluster: Executor | None = None, **kwargs: Any) -> Any:
    """Stands for `model.fit(*args, **kwargs)` of a compiled Keras 3 model. Not exact.

    The workers train copies of it, which are averaged. Validation and callbacks run on this
    computer, between the epochs.

    Args:
        cluster: By default the running one, or else a new local one.

    Returns:
        The `History`.
    """
    refuse_other_backends(model)
    model, cluster = unwrap(model, cluster)
    keras: Any = sys.modules.get("keras")
    if not (keras and isinstance(model, keras.Model)):
        raise BadType(
            f"model is {kind_of(model)}, not a Keras model. For one of PyTorch, use ap.train_steps."
        )
    if not model.compiled:
        raise BadOption("The model is not compiled. Call model.compile(...) before keras_fit.")
    check_cluster(cluster, "keras_fit")
    try:
        bound = inspect.signature(keras.Model.fit).bind(model, *args, **kwargs)
    except TypeError as error:
        raise BadType(f"keras_fit takes the arguments of model.fit, and {error}.") from None
    bound.apply_defaults()
    fit = SimpleNamespace(**bound.arguments)
    _check_callbacks(keras, fit.callbacks)
    if reason := _why_not_spread(keras, model, fit):
        WarningLog("keras_fit").warn(f"This is model.fit, on this computer, because {reason}.")
        return model.fit(*args, **kwargs)
    return _run(keras, model, fit, cluster)


def _check_callbacks(keras: Any, callbacks: Any) -> None:
    """Refuses one that acts on batches. Keras's own do so only when they are told to."""
    for callback in keras.tree.flatten(getattr(callbacks, "callbacks", callbacks or [])):
        methods = (getattr(callback, name) for name in _BATCH_METHODS)
        is_users = any(not str(getattr(m, "__module__", "")).startswith("keras.") for m in methods)
        frequencies = (getattr(callback, name, "epoch") for name in ("save_freq", "update_freq"))
        if is_users or any(frequency != "epoch" for frequency in frequencies):
            raise BadOption(
                f"The callback {type(callback).__name__} acts on each batch, and the workers train "
                "the batches apart. Move that to on_epoch_begin or on_epoch_end, or give "
                'save_freq="epoch". For a rate that changes with each batch, give the optimizer a '
                "LearningRateSchedule."
            )


def _why_not_spread(keras: Any, model: Any, fit: SimpleNamespace) -> str | None:
    optimizers = {id(v) for v in vars(model).values() if isinstance(v, keras.optimizers.Optimizer)}
    if optimizers != {id(model.optimizer)}:
        return "the model has optimizers other than the one of compile"
    if type(model).fit is not keras.Model.fit:
        return f"{type(model).__name__} has a fit of its own"
    return keras_data.why_not_spread(fit.x, fit.y, fit.steps_per_epoch)


def _data_of(fit: SimpleNamespace) -> KerasData:
    """Returns the training data. It sets `validation_data` if `validation_split` asks for that."""
    data = fit.x
    if fit.class_weight and fit.sample_weight is not None:
        raise BadOption("Give class_weight or sample_weight, not both.")
    if keras_data.is_arrays(fit.x):
        data = keras_data.as_arrays((fit.x, fit.y, fit.sample_weight))
        if fit.validation_split and fit.validation_data is None:
            data, fit.validation_data = keras_data.split_off(data, fit.validation_split)
    elif fit.y is not None or fit.sample_weight is not None or fit.validation_split:
        raise BadOption(
            f"x is a {type(fit.x).__name__}, which gives whole batches. Leave out y, sample_weight "
            "and validation_split."
        )
    return KerasData(data, fit.batch_size, fit.shuffle, fit.steps_per_epoch)


def _run(keras: Any, model: Any, fit: SimpleNamespace, cluster: Executor | None) -> Any:
    data = _data_of(fit)
    model.test_on_batch(*prepared(data.first_batch(), fit.class_weight))  # It builds the metrics.
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_weights)
    callbacks = fit.callbacks
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        # Keras's own bar would stand still, and then jump. Ours shows the epoch meanwhile.
        options = {"verbose": 2 * (fit.verbose != 0), "epochs": fit.epochs, "steps": data.steps}
        callbacks = keras.callbacks.CallbackList(
            callbacks, add_history=True, add_progbar=fit.verbose != 0, model=model, **options
        )
    model.stop_training, logs = False, {}
    callbacks.on_train_begin()  # It may restore a backup.
    step = KerasStep(model, fit.class_weight)
    for epoch in range(getattr(model, "_initial_epoch", None) or fit.initial_epoch, fit.epochs):
        callbacks.on_epoch_begin(epoch)
        metrics = _train_epoch(step, data, cluster, _CALL._replace(epochs=(epoch + 1, fit.epochs)))
        with metrics.progress:  # If the fit ends in here, the dashboard says so of this epoch.
            logs = epoch_logs(model, metrics.results())
            callbacks.on_train_batch_end((data.steps or 1) - 1, logs)
            if fit.validation_data is not None and _is_due(epoch + 1, fit.validation_freq):
                logs |= _validate(keras, model, fit, callbacks)
            callbacks.on_epoch_end(epoch, logs)
        if model.stop_training:
            break
    model.optimizer.finalize_variable_values(model.trainable_weights)
    callbacks.on_train_end(logs)
    return model.history


def _train_epoch(
    step: KerasStep, data: KerasData, cluster: Executor | None, call: Call
) -> EpochMetrics:
    model, optimizer = step.model, step.optimizer
    if not step.scheduler:  # A callback may have changed it.
        optimizer.param_groups[0]["lr"] = float(model.optimizer.learning_rate)
    models = {"model": model, "optimizer": optimizer, "progress": step.progress}
    model.train()
    try:
        found = TrainStep.find(step, models, {}, step.scheduler)
        found.looked_after = [model.optimizer, *model.metrics_variables]
        metrics = run_epoch(found, data.begin_epoch(), cluster, call)
    finally:
        model.eval()
        optimizer.bind()
        optimizer.iterations = step.progress["iterations"]
    data.end_epoch()
    return metrics


def _is_due(epoch: int, frequency: Any) -> bool:
    return epoch % frequency == 0 if isinstance(frequency, int) else epoch in frequency


def _validate(keras: Any, model: Any, fit: SimpleNamespace, callbacks: Any) -> dict[str, Any]:
    x, y, weights = keras.utils.unpack_x_y_sample_weight(fit.validation_data)
    logs = model.evaluate(
        x,
        y,
        sample_weight=weights,
        batch_size=fit.validation_batch_size or fit.batch_size,
        steps=fit.validation_steps,
        callbacks=callbacks,
        return_dict=True,
    )
    return {f"val_{name}": value for name, value in logs.items()}
