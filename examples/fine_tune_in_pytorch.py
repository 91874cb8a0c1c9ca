"""Fine-tunes a pretrained ResNet-50 on Fashion-MNIST, in a plain PyTorch script. Needs torch and timm.

With `--eager`, it leaves out the one line that brings fastbp in.
"""

import sys
import time

import fashion_data
import timm
import torch
from torch.nn import functional as F

BATCH, STEPS = 32, 40


def like_imagenet(images):
    """84×84, three channels, and about unit variance."""
    x = F.interpolate(torch.tensor(images).movedim(-1, 1) / 255, scale_factor=3)
    return (x.repeat(1, 3, 1, 1) - 0.45) / 0.225


(x, y), (x_test, y_test) = fashion_data.load()
torch.manual_seed(0)
model = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=10)
if "--eager" not in sys.argv:
    model = torch.compile(model, backend="fastbp")

optimizer = torch.optim.AdamW(model.parameters(), fused=True)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=STEPS)
seconds = []
for step in range(STEPS):
    start, rows = time.perf_counter(), slice(step * BATCH, (step + 1) * BATCH)
    optimizer.zero_grad()
    F.cross_entropy(model(like_imagenet(x[rows])), torch.tensor(y[rows]).long()).backward()
    optimizer.step()
    schedule.step()
    seconds.append(time.perf_counter() - start)

model.eval()
with torch.no_grad():
    accuracy = (model(like_imagenet(x_test[:500])).argmax(1).numpy() == y_test[:500]).mean()
print(f"first step {seconds[0]:.1f} s, the others {sum(seconds[1:]):.1f} s; accuracy {accuracy:.3f}")
