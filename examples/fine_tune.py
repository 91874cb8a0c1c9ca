"""Fine-tunes a pretrained ResNet-18 on 6,000 pictures of Fashion-MNIST. Needs torch and huggingface-hub."""

import fashion_data
import numpy as np
import resnet18
import torch

import fastbp as fb


def like_imagenet(images):
    """84×84, three channels, and about unit variance."""
    return (images.repeat(3, 1).repeat(3, 2).repeat(3, 3) / np.float32(255) - 0.45) / 0.225


(x, y), (x_test, y_test) = fashion_data.load()
x, y, validation = like_imagenet(x[:6000]), y[:6000], (like_imagenet(x_test[:2000]), y_test[:2000])

torch.manual_seed(0)
model = resnet18.pretrained()
model.fc = torch.nn.Linear(512, 10)
net = fb.torch.from_torch(model, torch.zeros(1, 3, 84, 84))

net.freeze()
net.unfreeze(-1)
fb.Trainer(net, fb.CrossEntropy(), fb.Adam(3e-3)).fit(x, y, batch_size=50, validation=validation)

net.unfreeze()
trainer = fb.Trainer(net, fb.CrossEntropy(), fb.AdamW(1e-3, schedule=fb.CosineLR(240, warmup_steps=20)))
history = trainer.fit(x, y, epochs=2, batch_size=50, validation=validation)
print(f"test accuracy {history['val_accuracy'][-1]:.3f}")
