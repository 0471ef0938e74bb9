"""Takes a model that TensorFlow has saved, trains it on the cluster, and saves it again.

    python from_tensorflow.py model.keras       or model.h5

The model must take 28x28x1 pictures and give ten probabilities. Without a file, this makes one.
It needs `pip install keras`, and so does each host. None of them needs TensorFlow.
There, `load_model("trained.keras", compile=False)` opens the result.
"""

import argparse
import os

os.environ["KERAS_BACKEND"] = "torch"  # Keras reads this when it is imported.

import fashion_mnist
import keras
from keras import layers

import add_package as ap


def make(file):
    """A file is the same whichever backend has saved it."""
    model = keras.Sequential([keras.Input((28, 28, 1))])
    for filters in (16, 32):
        model.add(layers.Conv2D(filters, 3, padding="same"))
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
        model.add(layers.MaxPooling2D())
    model.add(layers.Flatten())
    model.add(layers.Dense(10, activation="softmax"))
    model.save(file)
    return file


def arrays(train, count):
    images, labels = fashion_mnist.load(train, count).tensors
    return images.permute(0, 2, 3, 1).numpy(), labels.numpy()


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("file", nargs="?", help="a .keras or .h5 file")
parser.add_argument("--small", action="store_true", help="a few images, to see that it works")
options = parser.parse_args()
count, epochs = (3000, 2) if options.small else (60_000, 10)

keras.utils.set_random_seed(0)
# An .h5 file's optimizer does not load in Keras 3, so the model is compiled here.
model = keras.saving.load_model(options.file or make("untrained.keras"), compile=False)
model.compile(optimizer="adam", loss="sparse_categorical_crossentropy", metrics=["accuracy"])
history = ap.keras_fit(  # In place of model.fit(...).
    model,
    *arrays(True, count),
    batch_size=64,
    epochs=epochs,
    validation_data=arrays(False, count // 6),
    callbacks=[
        keras.callbacks.ModelCheckpoint("trained.keras", save_best_only=True),
        keras.callbacks.EarlyStopping(patience=3),
    ],
)
print(f"Best accuracy: {max(history.history['val_accuracy']):.1%}. The model is in trained.keras.")
