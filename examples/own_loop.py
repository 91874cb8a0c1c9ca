"""A hand-written training loop, with an activation and a loss of our own: the median of a noisy wave."""

import numpy as np

import fastbp as fb

snake = fb.Activation("snake", lambda z: z + np.sin(z) ** 2, lambda z: 1 + np.sin(2 * z))


def pinball(output, y, quantile=0.5):
    slope = np.where(output > y, 1 - quantile, -quantile) / y.size
    return np.sum(slope * (output - y)), slope


net = fb.Network([fb.Dense(64), snake, fb.Dense(64), snake, fb.Dense(1)], input_shape=1, seed=0)
print(fb.check_gradients(net))

rng, optimizer = np.random.default_rng(0), fb.Adam(lr=1e-2, schedule=fb.CosineLR(2000, warmup_steps=100))
for _ in range(2000):
    x = rng.uniform(-3, 3, (128, 1))
    value, grad_output = pinball(net.forward(x), np.sin(2 * x) + 0.1 * rng.standard_cauchy(x.shape))
    net.backward(grad_output, input_gradient=False)
    optimizer.step(net)

x = np.linspace(-3, 3, 200)[:, None]
print(f"mean distance from the wave: {abs(net.predict(x) - np.sin(2 * x)).mean():.3f}")
