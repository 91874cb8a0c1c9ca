"""A variational autoencoder finds the two numbers behind pictures of a spot: where it is."""

import numpy as np

import fastbp as fb

rng = np.random.default_rng(0)
centres = rng.uniform(2, 9, (4000, 1, 1, 2))
grid = np.moveaxis(np.indices((12, 12)), 0, -1)
pictures = np.exp(-((grid - centres) ** 2).sum(-1) / 4)


def autoencoder(picture):
    h = fb.Sequential([fb.Flatten(), fb.Dense(64), fb.ReLU()])(picture)
    mean = fb.Dense(2, name="mean")(h)
    log_variance = fb.Dense(2)(h)
    code = mean + np.exp(log_variance / 2) * fb.noise_like(mean)
    rebuilt = fb.Sequential([fb.Dense(64), fb.ReLU(), fb.Dense(144), fb.Reshape((12, 12))])(code)
    return {"error": rebuilt - picture, "mean": mean, "log_variance": log_variance}


def negative_elbo(output, _):
    """For pixels with Gaussian noise of variance 0.01."""
    mean, log_variance = output["mean"], output["log_variance"]
    divergence = (mean**2 + np.exp(log_variance) - log_variance - 1).sum(1) / 2
    return (output["error"] ** 2).sum((1, 2)) / 0.02 + divergence


net = fb.Network(autoencoder, (12, 12), seed=0)
fb.Trainer(net, fb.Loss(negative_elbo), fb.Adam(lr=3e-3)).fit(pictures, epochs=30, progress=False)

print("codes:", net.extract("mean").predict(pictures[:2]))
print("share of the variance left unexplained:", np.mean(net.predict(pictures)["error"] ** 2) / pictures.var(0).mean())
