"""fastbp among Python threads: a search for the learning rate in a pool, then training fed by a loader thread."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import fastbp as fb

rng = np.random.default_rng(0)
x = rng.standard_normal((6000, 12), np.float32)
y = x[:, 0] * x[:, 1] > x[:, 2]
x, y, validation = x[:5000], y[:5000], (x[5000:], y[5000:])


def new_trainer(lr, threads=None):
    net = fb.Network([fb.Dense(64), fb.ReLU(), fb.Dense(2)], 12, seed=0, threads=threads)
    return fb.Trainer(net, fb.CrossEntropy(), fb.Adam(lr))


def trial(lr):
    """With one thread for each network, the trials share the cores between them."""
    return new_trainer(lr, threads=1).fit(x, y, epochs=5, validation=validation, progress=False)["val_loss"][-1]


def noisy_batches():
    """A thread prepares the next batches while the kernels, which do not hold the GIL, train on this one."""
    ready = queue.Queue(maxsize=4)

    def load():
        for rows in rng.permutation(len(x)).reshape(-1, 100):
            ready.put((x[rows] + 0.05 * rng.standard_normal((100, 12), np.float32), y[rows]))
        ready.put(None)

    threading.Thread(target=load, daemon=True).start()
    while batch := ready.get():
        yield batch


rates = [1e-4, 1e-3, 1e-2, 1e-1]
with ThreadPoolExecutor(fb.get_num_threads()) as pool:
    losses = dict(zip(rates, pool.map(trial, rates), strict=True))
for lr, loss in losses.items():
    print(f"lr {lr:g}: validation loss {loss:.3f}")

trainer = new_trainer(min(losses, key=losses.get))
trainer.fit(noisy_batches, epochs=10, progress=False)
print(f"accuracy {trainer.evaluate(*validation)['accuracy']:.3f}")
