"""Takes a convolutional network past 95% on Fashion-MNIST, with flips, crops and an average of the weights.

It saves a checkpoint after each epoch. Stop it at any time, and run it again to go on.
"""

import time

from fashion_data import load

import fastbp as fb

EPOCHS, BATCH = 30, 128
training, test = load()


def normed(filters):
    return [fb.Conv2d(filters, 3, padding=1, bias=False), fb.BatchNorm(), fb.ReLU()]


def stage(filters):
    """Half the size, and then a residual block."""
    return [*normed(filters), fb.MaxPool2d(2), fb.Residual([*normed(filters), *normed(filters)])]


augmentation = [fb.RandomFlip(axis=2), fb.RandomCrop(2), fb.Rescale(1 / 90, -0.8)]
head = [fb.GlobalMaxPool(), fb.Dropout(0.2), fb.Dense(10), fb.Rescale(1 / 8)]
net = fb.Network([*augmentation, *normed(32), *stage(64), *stage(128), *head], (28, 28, 1), seed=0)

steps = EPOCHS * -(-len(training[0]) // BATCH)
schedule = fb.CosineLR(steps, warmup_steps=steps // 10)
optimizer = fb.SGD(
    0.1, 0.9, weight_decay=5e-4, nesterov=True, schedule=schedule, groups={"*.bias": {"weight_decay": 0}}
)
trainer = fb.Trainer(net, fb.CrossEntropy(label_smoothing=0.1), optimizer, ema=0.999)

start = time.perf_counter()
trainer.fit(*training, epochs=EPOCHS, batch_size=BATCH, checkpoint="fashion.safetensors")
print(f"trained for {time.perf_counter() - start:.0f} s")
for name, model in {"last weights": net, "averaged weights": trainer.averaged}.items():
    print(f"{name}: test accuracy {(model.predict(test[0]).argmax(axis=1) == test[1]).mean():.4f}")
