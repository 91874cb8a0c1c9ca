"""Trains a dense and a convolutional network past their published test accuracies on Fashion-MNIST."""

import time

from fashion_data import load

import fastbp as fb

training, test = load()


def dense(*widths):
    return [layer for width in widths for layer in (fb.Dense(width), fb.ReLU())]


convolutions = [fb.Conv2d(32, 3), fb.ReLU(), fb.Conv2d(64, 3), fb.ReLU(), fb.MaxPool2d(2)]
RUNS = {  # hidden layers, batch size, epochs at 1e-3, epochs at 1e-4, the published accuracy
    "mlp": ([fb.Flatten(), *dense(256, 128, 100)], 128, 12, 3, 0.8833),
    "convnet": ([*convolutions, fb.Flatten(), *dense(128)], 64, 3, 1, 0.916),
}

for name, (hidden, batch_size, fast_epochs, slow_epochs, published) in RUNS.items():
    net = fb.Network([fb.Rescale(1 / 90, -0.8), *hidden, fb.Dense(10)], input_shape=(28, 28, 1), seed=0)
    trainer, start = fb.Trainer(net, fb.CrossEntropy(), fb.Adam(lr=1e-3)), time.perf_counter()
    trainer.fit(*training, epochs=fast_epochs, batch_size=batch_size)
    trainer.optimizer.lr = 1e-4
    trainer.fit(*training, epochs=slow_epochs, batch_size=batch_size)
    seconds, accuracy = time.perf_counter() - start, trainer.evaluate(*test)["accuracy"]
    print(f"{name}: test accuracy {accuracy:.4f} (published: {published}) after {seconds:.0f} s")
