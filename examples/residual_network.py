"""A residual network with batch norm on Fashion-MNIST, trained on batches that a generator shifts and mirrors."""

import numpy as np
from fashion_data import load

import fastbp as fb

EPOCHS, BATCH = 12, 120
(images, labels), test = load()
padded, rng = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)]), np.random.default_rng(0)


def augmented_batches():
    for rows in rng.permutation(len(images)).reshape(-1, BATCH):
        top, left = rng.integers(3, size=2)
        batch = padded[rows, top : top + 28, left : left + 28]
        batch[::2] = batch[::2, :, ::-1]
        yield batch, labels[rows]


def convolution(filters):
    return [fb.Conv2d(filters, 3, padding="same", bias=False), fb.BatchNorm()]


def block(filters):
    return [fb.Residual([*convolution(filters), fb.ReLU(), *convolution(filters)]), fb.ReLU()]


net = fb.Network(
    [
        fb.Rescale(1 / 90, -0.8),
        *[*convolution(16), fb.ReLU(), *convolution(48), fb.ReLU(), fb.MaxPool2d(2), *block(48)],
        *[*convolution(96), fb.ReLU(), fb.MaxPool2d(2), *block(96)],
        *[fb.GlobalAvgPool(), fb.Dense(10)],
    ],
    input_shape=(28, 28, 1),
    seed=0,
)
schedule = fb.OneCycleLR(total_steps=EPOCHS * len(images) // BATCH)
optimizer = fb.SGD(lr=0.1, momentum=0.9, nesterov=True, weight_decay=5e-4, schedule=schedule)
trainer = fb.Trainer(net, fb.CrossEntropy(label_smoothing=0.1), optimizer)
trainer.fit(augmented_batches, epochs=EPOCHS)
print(f"test accuracy {trainer.evaluate(*test)['accuracy']:.4f}")
net.save("residual_network.safetensors")
