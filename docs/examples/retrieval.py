"""Index texts by their gradients on distilgpt2, and find those that would teach it most of a query.

The texts are the first sentences of docstrings in Python's standard library. A step on a text
lowers a query's loss by the inner product of their gradients, which projections estimate.

Usage: python retrieval.py [index.pt [number of texts]]
"""

import ast
import random
import sys
import sysconfig
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from gradwright import jacobian

DIM, BATCH, CHECKED = 8192, 32, 512
QUERIES = [
    "Send a message to the mail server.",
    "Compute the average of a list of numbers.",
    "Delete a folder and all the files in it.",
    "Wait until the other thread has finished.",
]


def sentences(count):
    found = set()
    for path in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                found.add(" ".join(text.split("\n\n")[0].split()).split(". ")[0])
    usable = sorted(text for text in found if 5 <= len(text.split()) <= 16)
    return random.Random(0).sample(usable, min(count, len(usable)))


def main(path="index.pt", count=2000):
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    blocks = model.requires_grad_(False).transformer.h.requires_grad_()

    def losses(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        logits = model(**batch).logits[:, :-1].flatten(0, 1)
        each = F.cross_entropy(logits, batch.input_ids[:, 1:].flatten(), reduction="none")
        return (each.view(len(texts), -1) * batch.attention_mask[:, 1:]).sum(1)

    def batches(texts, label):
        return (texts[at : at + BATCH] for at in tqdm(range(0, len(texts), BATCH), label))

    texts, start = sentences(int(count)), time.perf_counter()
    rows = [jacobian.project(losses(some), blocks, dim=DIM) for some in batches(texts, "indexing")]
    print(f"ms for each text: {(time.perf_counter() - start) / len(texts) * 1e3:.0f}")
    torch.save({"texts": texts, "rows": torch.cat(rows).bfloat16()}, path)

    index, queries = torch.load(path), jacobian.linearize(losses(QUERIES), blocks)
    # Cosines, or else the texts with the longest gradients would answer every query.
    scores = F.normalize(index["rows"].float()) @ F.normalize(queries.project(DIM)).T
    for query, best in zip(QUERIES, scores.topk(3, dim=0).indices.T, strict=True):
        print(query, *(f"    {index['texts'][at]}" for at in best), sep="\n")

    jacobians = (
        jacobian.linearize(losses(t), blocks) for t in batches(texts[:CHECKED], "checking")
    )
    exact = torch.cat([J.gramian(queries) / J.row_norms()[:, None] for J in jacobians])
    pairs = list(zip(scores[:CHECKED].T, exact.T, strict=True))
    correlations = [spearmanr(a, b).statistic for a, b in pairs]
    shared = [torch.isin(a.topk(10).indices, b.topk(10).indices).sum().item() for a, b in pairs]
    print("rank correlation with the exact scores:", *(f"{c:.2f}" for c in correlations))
    print("of the exact top ten, found:", *shared)


if __name__ == "__main__":
    main(*sys.argv[1:3])
