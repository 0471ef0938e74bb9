"""Tells whoever brings a TensorFlow or JAX model how to get the same model on PyTorch."""

from torch import nn

from add_package.errors import BadType

_KERAS_PACKAGES = ("keras", "tf_keras", "tensorflow")


def refuse_other_backends(model: object) -> None:
    """Raises `BadType` for a model of TensorFlow, or of Keras on another backend than torch."""
    bases = type(model).__mro__
    is_keras = any(base.__module__.partition(".")[0] in _KERAS_PACKAGES for base in bases)
    is_model = any(base.__name__ in ("Layer", "Module", "AutoTrackable") for base in bases)
    if is_keras and is_model and not isinstance(model, nn.Module):
        raise BadType(
            f"This {type(model).__name__} is a TensorFlow or JAX model, and the workers run "
            "PyTorch. Keras 3 runs the same model there. Save it with model.save('model.keras'). "
            "Then begin your script with os.environ['KERAS_BACKEND'] = 'torch', before `import "
            "keras`, and keras.saving.load_model('model.keras') opens it. "
            "It opens an .h5 file too."
        )
