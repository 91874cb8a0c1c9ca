"""A siamese network: one encoder, called twice, learns whether two noisy signals have the same frequency."""

import numpy as np

import fastbp as fb

rng = np.random.default_rng(0)


def signals(frequencies):
    phases = rng.uniform(0, 2 * np.pi, (len(frequencies), 1))
    waves = np.sin(frequencies[:, None] * np.arange(48) + phases)
    return (waves + rng.normal(0, 0.3, waves.shape))[..., None]


def pairs(count):
    is_same = rng.random(count) < 0.5
    first = rng.uniform(0.2, 2, count)
    second = np.where(is_same, first, 0.2 + (first + rng.uniform(0.1, 1.3, count)) % 1.8)
    return {"left": signals(first), "right": signals(second)}, is_same


encoder = fb.Sequential([fb.Conv1d(16, 9), fb.ReLU(), fb.GlobalAvgPool(), fb.Dense(8)], name="encoder")


def distance(left, right):
    return np.linalg.norm(encoder(left) - encoder(right), axis=1)


def contrastive(distance, is_same):
    return np.where(is_same, distance, np.maximum(1 - distance, 0)) ** 2


net = fb.Network(distance, {"left": (48, 1), "right": (48, 1)}, seed=0)
fb.Trainer(net, fb.Loss(contrastive), fb.Adam(lr=1e-2)).fit(*pairs(4000), epochs=5, progress=False)

x, is_same = pairs(1000)
print("embeddings:", net.extract("encoder").predict({"left": x["left"]}).shape)
print("accuracy:", np.mean((net.predict(x) < 0.5) == is_same))
