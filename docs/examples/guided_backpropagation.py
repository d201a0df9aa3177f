"""Guided backpropagation on a pretrained ResNet-50, with no change to the model's code.

Usage: python guided_backpropagation.py [FIGURE]
Needs transformers and pillow, and downloads microsoft/resnet-50 (100 MB).
"""

import sys

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_sample_image
from torch import nn
from transformers import AutoModelForImageClassification

from gradwright.modules import override, rules

model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
model.requires_grad_(False)

photo = torch.tensor(load_sample_image("flower.jpg")[:, 106:533]).permute(2, 0, 1) / 255
photo = nn.functional.interpolate(photo[None], size=224, mode="bilinear", antialias=True)
mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
pixels = ((photo - mean) / deviation).requires_grad_()


def saliency():
    """Return the logits, and the gradient of the largest with respect to the pixels."""
    logits = model(pixels).logits[0]
    return logits, torch.autograd.grad(logits.max(), pixels)[0][0]


logits, plain = saliency()
with override(model, {nn.ReLU: rules.GuidedBackprop}) as ruled:
    guided_logits, guided = saliency()

label = model.config.id2label[logits.argmax().item()]
print(f"prediction: {label}")
print(f"rules on {len(ruled)} ReLUs; logits unchanged: {torch.equal(logits, guided_logits)}")

figure, panels = plt.subplots(1, 3, figsize=(7.5, 2.8), layout="constrained")
panels[0].imshow(photo[0].permute(1, 2, 0).clamp(0, 1))
for panel, gradient in zip(panels[1:], (plain, guided), strict=True):
    size = gradient.abs().amax(0)
    panel.imshow(size, cmap="gray_r", vmax=size.quantile(0.99))
for panel, title in zip(panels, (label, "gradient", "guided backpropagation"), strict=True):
    panel.set(title=title, xticks=[], yticks=[])
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "guided_backpropagation.png", dpi=90)
