"""Which tokens made distilgpt2 choose its next word, with no change to the model's code.

Usage: python token_relevance.py [FIGURE]
Needs transformers, and downloads distilbert/distilgpt2 (350 MB).
"""

import sys

import matplotlib.pyplot as plt
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gradwright.modules import override, rules

NAME = "distilbert/distilgpt2"
PROMPT = "Last year my sister moved to Japan, and by now she speaks fluent"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).eval().requires_grad_(False)
tokens = tokenizer(PROMPT, return_tensors="pt").input_ids
embeddings = model.get_input_embeddings()(tokens).requires_grad_()


def explain():
    """Return the next token's logits, and each token's part in the lead of the largest."""
    logits = model(inputs_embeds=embeddings).logits[0, -1]
    (gradient,) = torch.autograd.grad(logits.max() - logits.mean(), embeddings)
    return logits, (embeddings * gradient).sum(-1)[0].detach()


logits, plain = explain()
with override(model, rules.transformer_lrp(model)):
    ruled_logits, relevance = explain()

words = [tokenizer.decode(token).strip() for token in tokens[0]]
chosen = tokenizer.decode(logits.argmax()).strip()
print(f"next word: {chosen}; logits unchanged: {torch.equal(logits, ruled_logits)}")
print(f"most relevant token: {words[relevance.argmax()]}")

figure, panels = plt.subplots(2, figsize=(9, 4), sharex=True, layout="constrained")
titles = ("gradient × input", "attention-aware relevance propagation")
for panel, scores, title in zip(panels, (plain, relevance), titles, strict=True):
    panel.bar(range(len(words)), scores, color=["C3" if score > 0 else "C0" for score in scores])
    panel.axhline(0, color="black", linewidth=0.8)
    panel.set(title=title, ylabel="part of the logit")
panels[-1].set_xticks(range(len(words)), words)
figure.suptitle(f"Why distilgpt2 continues with “{chosen}”")
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "token_relevance.png", dpi=90)
