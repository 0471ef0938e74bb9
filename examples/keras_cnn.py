"""A Keras 3 CNN that trains on Fashion-MNIST over the cluster. One line is not plain Keras."""

import argparse
import os
import sys

import fashion_mnist

import add_package as ap

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="a few images, to see that it works")
count, batch, epochs = (1024, 64, 2) if parser.parse_args().small else (None, 256, 3)

os.environ["KERAS_BACKEND"] = "torch"  # Keras reads this when it is imported.
try:
    import keras
    from keras import layers
except ModuleNotFoundError:
    sys.exit("This example needs Keras 3: pip install keras")


def channels_last(train):
    images, labels = fashion_mnist.load(train, count).tensors
    return images.permute(0, 2, 3, 1).numpy(), labels.numpy()


training, test = channels_last(train=True), channels_last(train=False)
keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(64, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(10),
    ]
)

# The one line. Without `split`, the planner may keep so small a model on this computer.
model = ap.distribute(model, split="batch")

loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(optimizer="adam", loss=loss, metrics=["accuracy"])
model.fit(*training, batch_size=batch, epochs=epochs, verbose=2)
_, accuracy = model.evaluate(*test, batch_size=batch, verbose=0)
print(f"Test accuracy: {accuracy:.1%}\n{model.last_run}")
