"""Trains a residual network on Fashion-MNIST with flips, crops, cut-out squares and an average of the weights.

It takes over an hour on two cores, and saves a checkpoint after each epoch. If you stop it, run it again to go on.
"""

from functools import partial

import numpy as np
from fashion_data import load

import fastbp as fb

BATCH = 128
SQUARE = np.pad(np.ones((12, 12)), 8)[..., None]
training, (images, labels) = load()


def convolution(filters, *pool):
    return [fb.Conv2d(filters, 3, padding=1, bias=False), *pool, fb.BatchNorm(), fb.SiLU()]


def stage(filters):
    """Half the size, and then a residual block."""
    return [*convolution(filters, fb.MaxPool2d(2)), fb.Residual([*convolution(filters), *convolution(filters)])]


def model(cuts_holes, image):
    image = fb.Sequential([fb.RandomFlip(), fb.RandomCrop(2), fb.Rescale(1 / 90, -0.8)])(image)
    # In training, one square moves and the other is dropped. In inference, they cancel.
    square = np.zeros_like(image) + SQUARE
    hole = fb.RandomCrop(14)(square) - fb.Dropout(1)(square)
    head = [fb.GlobalMaxPool(), fb.Dropout(0.2), fb.Dense(10), fb.Rescale(1 / 8)]
    return fb.Sequential([*convolution(32), *stage(64), *stage(192), *head])(
        image * (1 - hole) if cuts_holes else image
    )


def train(net, epochs, lr, checkpoint):
    steps = epochs * -(-len(training[0]) // BATCH)
    schedule = fb.CosineLR(steps, warmup_steps=steps // 20, final_factor=0.02)
    groups = {"*.bias": {"weight_decay": 0}}
    optimizer = fb.SGD(lr, 0.9, weight_decay=5e-4, nesterov=True, schedule=schedule, groups=groups)
    trainer = fb.Trainer(net, fb.CrossEntropy(label_smoothing=0.1), optimizer, ema=0.999)
    trainer.fit(*training, epochs=epochs, batch_size=BATCH, checkpoint=checkpoint)
    return trainer


with_holes, net = (fb.Network(partial(model, cuts_holes), (28, 28, 1), seed=0) for cuts_holes in (True, False))
net.load_state_dict(train(with_holes, 50, 0.1, "fashion.safetensors").averaged.state_dict())
trainer = train(net, 6, 0.02, "fashion-whole.safetensors")  # ends on whole garments, like those of the test

logits = {"last weights": net.predict(images), "averaged weights": trainer.averaged.predict(images)}
logits["those, with mirror images"] = logits["averaged weights"] + trainer.averaged.predict(images[:, :, ::-1])
for name, outputs in logits.items():
    print(f"{name}: test accuracy {(outputs.argmax(axis=1) == labels).mean():.4f}")
