"""`make demo`: a dense and a convolutional network on the handwritten digits that come with scikit-learn."""

import time

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fastbp as fb

EPOCHS = 40
digits = load_digits()
x, x_test, y, y_test = train_test_split(digits.images, digits.target, random_state=0)

convolutions = [fb.Conv2d(16, 3, padding="same"), fb.ReLU(), fb.Conv2d(32, 3), fb.ReLU(), fb.MaxPool2d(2)]
for name, hidden in {
    "dense": [fb.Flatten(), fb.Dense(128), fb.ReLU()],
    "convolutional": [*convolutions, fb.Flatten()],
}.items():
    net = fb.Network([fb.Rescale(1 / 16), *hidden, fb.Dense(10)], input_shape=(8, 8, 1), seed=0)
    trainer = fb.Trainer(net, fb.CrossEntropy(), fb.Adam(lr=3e-3))
    trainer.fit(x, y, batch_size=64, progress=False)  # the first epoch may have to compile, so it is not timed
    start = time.perf_counter()
    trainer.fit(x, y, epochs=EPOCHS, batch_size=64, progress=False)
    speed, accuracy = EPOCHS * len(x) / (time.perf_counter() - start), trainer.evaluate(x_test, y_test)["accuracy"]
    print(
        f"\n{net}\n{name}: test accuracy {accuracy:.3f}, {speed:,.0f} images a second on {fb.get_num_threads()} threads"
    )
