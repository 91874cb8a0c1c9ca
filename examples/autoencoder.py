"""A convolutional autoencoder on Fashion-MNIST. It writes test images above their reconstructions."""

import numpy as np
from fashion_data import load
from matplotlib.image import imsave

import fastbp as fb

training, test = (images / np.float32(255) for images, _ in load())
by_two = {"kernel_size": 4, "stride": 2, "padding": 1}  # halves the image, or doubles it if transposed
encoder = [fb.Conv2d(16, **by_two), fb.ReLU(), fb.Conv2d(32, **by_two), fb.ReLU(), fb.Flatten(), fb.Dense(32)]
decoder = [fb.Dense(7 * 7 * 32), fb.ReLU(), fb.Reshape((7, 7, 32)), fb.ConvTranspose2d(16, **by_two), fb.ReLU()]
net = fb.Network([*encoder, *decoder, fb.ConvTranspose2d(1, **by_two), fb.Sigmoid()], input_shape=(28, 28, 1), seed=0)

trainer = fb.Trainer(net, fb.MSE(), fb.Adam(lr=2e-3))
history = trainer.fit(training, training, epochs=3, validation=(test, test))

shown = test[:12]
picture = np.vstack([np.hstack(row) for row in (shown, net.predict(shown))])[..., 0]
imsave("reconstructions.png", picture.repeat(3, 0).repeat(3, 1), cmap="gray", vmin=0, vmax=1)
print(f"mean squared error on the test set {history['val_loss'][-1]:.4f}; wrote reconstructions.png")
