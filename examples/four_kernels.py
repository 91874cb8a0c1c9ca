"""A convolutional network from im2row, col2im, bias_grad, hadamard and `@` alone. It tells which way a bar lies."""

import numpy as np

from fastbp.ops import bias_grad, col2im, hadamard, im2row

rng = np.random.default_rng(0)


def bars(count):
    """Noisy 8×8 images with a vertical (0) or a horizontal (1) bar."""
    x, y = rng.normal(0, 0.5, (count, 8, 8, 1)), rng.integers(2, size=count)
    x[np.arange(count), :, rng.integers(8, size=count)] += 1.5
    x[y == 1] = x[y == 1].swapaxes(1, 2)
    return x, y


weights = [rng.normal(0, (2 / rows) ** 0.5, (rows, columns)) for rows, columns in [(9, 8), (72, 8), (128, 2)]]
biases = [np.zeros(w.shape[1]) for w in weights]

for step in range(400):
    x, y = bars(64)
    rows1 = im2row(x, 3)
    z1 = rows1 @ weights[0] + biases[0]
    a1 = np.maximum(z1, 0).reshape(-1, 6, 6, 8)
    rows2 = im2row(a1, 3)
    z2 = rows2 @ weights[1] + biases[1]
    a2 = np.maximum(z2, 0).reshape(len(x), -1)
    logits = a2 @ weights[2] + biases[2]

    powers = np.exp(logits - logits.max(1, keepdims=True))
    delta3 = (powers / powers.sum(1, keepdims=True) - np.eye(2)[y]) / len(x)
    delta2 = hadamard((delta3 @ weights[2].T).reshape(z2.shape), z2, "relu")
    delta1 = hadamard(col2im(delta2 @ weights[1].T, a1.shape, 3).reshape(z1.shape), z1, "relu")
    for w, b, inputs, delta in zip(weights, biases, (rows1, rows2, a2), (delta1, delta2, delta3), strict=True):
        w -= 0.1 * inputs.T @ delta
        b -= 0.1 * bias_grad(delta)
    if step % 100 == 99:
        print(f"step {step + 1}: accuracy on new images {np.mean(logits.argmax(1) == y):.2f}")
