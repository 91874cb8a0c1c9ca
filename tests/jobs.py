"""Work for other threads and processes. Each job returns a digest of its result's bits."""

import hashlib

import numpy as np

import fastbp as fb

X = np.random.default_rng(0).standard_normal((64, 10, 10, 4), np.float32)
Y = np.arange(64) % 3


def new_trainer():
    layers = [fb.Conv2d(16, 3), fb.BatchNorm(), fb.ReLU(), fb.Dropout(0.1), fb.Flatten(), fb.Dense(3)]
    return fb.Trainer(fb.Network(layers, X.shape[1:], seed=0, threads=2), fb.CrossEntropy(), fb.Adam())


SHARED = new_trainer().net


def digest(value):
    arrays = value.state_dict().values() if isinstance(value, fb.Network) else [value]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def train(_=None):
    trainer = new_trainer()
    trainer.fit(X, Y, epochs=3, batch_size=32, progress=False)
    return digest(trainer.net)


def predict():
    return digest(np.concatenate([SHARED.predict(X[:rows]) for rows in (64, 64, 1, 33)]))


def call_ops():
    rows = fb.ops.im2row(X, 3)
    return digest(fb.ops.dense(rows, fb.ops.hadamard(rows[:36], rows[36:72], "relu"), fb.ops.bias_grad(rows)))


JOBS = [train, predict, call_ops]


def run_all(_=None):
    return [job() for job in JOBS]
