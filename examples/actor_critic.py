"""Actor-critic: one body with two heads learns to walk to the middle of a line, in 64 games at once."""

import numpy as np

import fastbp as fb

GAMES, DISCOUNT = 64, 0.9
rng = np.random.default_rng(0)


def agent(position):
    h = fb.Tanh()(fb.Dense(32)(position[:, None]))
    logits = fb.Dense(3)(h)  # go left, stay, go right
    logits = logits - fb.stop_gradient(logits.max(1, keepdims=True))
    return {"log_policy": logits - np.log(np.exp(logits).sum(1, keepdims=True)), "value": fb.Dense(1)(h)[:, 0]}


def loss(output, y):
    log_policy = output["log_policy"]
    advantage = y["return"] - output["value"]
    taken = np.take_along_axis(log_policy, y["action"][:, None], 1)[:, 0]
    entropy = -(np.exp(log_policy) * log_policy).sum(1)
    return -taken * fb.stop_gradient(advantage) + advantage**2 / 2 - 0.01 * entropy


net = fb.Network(agent, (), seed=0)
trainer = fb.Trainer(net, fb.Loss(loss), fb.Adam(lr=3e-3))

position = rng.uniform(-1, 1, GAMES)
for _ in range(1500):
    action = np.argmax(net.predict(position)["log_policy"] + rng.gumbel(size=(GAMES, 3)), axis=1)
    reached = np.clip(position + 0.1 * (action - 1), -1, 1)
    trainer.step(position, {"action": action, "return": DISCOUNT * net.predict(reached)["value"] - abs(reached)})
    position = np.where(rng.random(GAMES) < 0.1, rng.uniform(-1, 1, GAMES), reached)

position = np.linspace(-1, 1, 101)
for _ in range(12):
    position += 0.1 * (net.predict(position)["log_policy"].argmax(1) - 1)
print("mean distance from the middle after 12 moves:", abs(position).mean())
