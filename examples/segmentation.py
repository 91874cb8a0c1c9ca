"""A U-Net labels each pixel of scenes made of Fashion-MNIST's garments, also of larger ones than it has seen."""

import numpy as np
from fashion_data import load

import fastbp as fb

BACKGROUND, UNSURE, SIDE = 10, 255, 28
rng = np.random.default_rng(0)


def scenes(images, labels, count, rows, columns):
    """Garments on a grid. Their faint edges have no label."""
    picks = rng.integers(len(images), size=(count, rows, columns))
    pixels = images[picks, ..., 0].transpose(0, 1, 3, 2, 4).reshape(count, rows * SIDE, columns * SIDE)
    kinds = labels[picks].repeat(SIDE, axis=1).repeat(SIDE, axis=2)
    return pixels[..., None], np.where(pixels > 40, kinds, np.where(pixels > 0, UNSURE, BACKGROUND))


def block(h, filters):
    for _ in range(2):
        h = fb.Sequential([fb.Conv2d(filters, 3, padding=1, bias=False), fb.GroupNorm(4), fb.ReLU()])(h)
    return h


def level(h, filters, below):
    h = block(h, filters)
    if not below:
        return h
    deeper = level(fb.MaxPool2d(2)(h), 2 * filters, below - 1)
    return block(np.concatenate([h, fb.ConvTranspose2d(filters, 2, stride=2)(deeper)], axis=-1), filters)


training, test = load()
net = fb.Network(lambda image: fb.Conv2d(11, 1)(level(image / 255, 16, 2)), (None, None, 1), seed=0)
loss = fb.CrossEntropy(ignore_index=UNSURE) + 0.5 * fb.Dice(ignore_index=UNSURE)
trainer = fb.Trainer(net, loss, fb.AdamW(5e-3, schedule=fb.CosineLR(4 * 250, warmup_steps=50)))
trainer.fit(*scenes(*training, 2000, 2, 2), epochs=4, batch_size=8)

for rows, columns in [(2, 2), (3, 5)]:
    results = trainer.evaluate(*scenes(*test, 100, rows, columns), metrics=["iou"])
    print(f"{rows * SIDE}×{columns * SIDE} pixels: accuracy {results['accuracy']:.3f}, IoU {results['iou']:.3f}")
