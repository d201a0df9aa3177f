"""Make distilgpt2 forget the order of the weekdays and keep that of the months, with LoRA.

Each example lists three in a row and asks for the next. Hugging Face's Trainer runs the loop, and
`weighted_loss` combines the two objectives. Number words are in neither, and show the side effects.

Usage: python unlearning.py [figure.png]
"""

import calendar
import sys
import tempfile

import matplotlib.pyplot as plt
import peft
import torch
import transformers

from gradwright.jacobian import weighted_loss
from gradwright.jacobian.aggregation import Constant, Mean, UPGrad

MODEL, STEPS = "distilbert/distilgpt2", 10
LISTS = {
    "weekdays": [*calendar.day_name, *calendar.day_name[:3]],
    "months": calendar.month_name[1:],
    "numbers": ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"],
}
METHODS = {"forget only": Constant({"forget": 1, "retain": 0}), "Mean": Mean(), "UPGrad": UPGrad()}


def log_chances(model, tokens):
    """Return the log-probability of each row's last token."""
    logits = model(tokens[:, :-1], logits_to_keep=1, use_cache=False).logits[:, -1]
    return logits.log_softmax(1).gather(1, tokens[:, -1:])[:, 0]


class Unlearner(transformers.Trainer):
    def __init__(self, aggregator, **options):
        super().__init__(**options)
        self.aggregator, self.history = aggregator, []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        found, forget = log_chances(model, inputs["tokens"]), inputs["forget"]
        self.history.append([found[rows].exp().mean().item() for rows in (forget, ~forget)])
        losses = {
            "forget": -torch.log1p(-found[forget].exp()).mean(),
            "retain": -found[~forget].mean(),
        }
        return weighted_loss(losses, self.aggregator)


def unlearn(aggregator, tokens):
    """Return the chances of the right weekday and month before each step, and the model."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
    )
    lora = peft.LoraConfig(target_modules=["c_fc"], layers_to_transform=[4, 5], fan_in_fan_out=True)
    model = peft.get_peft_model(model, lora)
    data = [{"tokens": row, "forget": True} for row in tokens["weekdays"]]
    data += [{"tokens": row, "forget": False} for row in tokens["months"]]
    with tempfile.TemporaryDirectory() as scratch:
        options = transformers.TrainingArguments(
            scratch,
            max_steps=STEPS,
            learning_rate=0.003,
            per_device_train_batch_size=len(data),
            remove_unused_columns=False,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = Unlearner(aggregator, model=model, args=options, train_dataset=data)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return torch.tensor(trainer.history), model


@torch.no_grad()
def report(name, model, tokens):
    chances = (
        f"{kind} {log_chances(model, rows).exp().mean():.3f}" for kind, rows in tokens.items()
    )
    print(f"{name}: {', '.join(chances)}")


def main(path="unlearning.png"):
    tokenizer, tokens = transformers.AutoTokenizer.from_pretrained(MODEL), {}
    for kind, words in LISTS.items():
        texts = [" " + ", ".join(words[at : at + 4]) for at in range(len(words) - 3)]
        tokens[kind] = torch.tensor(tokenizer(texts).input_ids)

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained", sharey=True)
    for name, aggregator in METHODS.items():
        history, model = unlearn(aggregator, tokens)
        report(name, model, tokens)
        for axis, chances in zip(axes, history.T, strict=True):
            axis.plot(chances, label=name)
    with model.disable_adapter():
        report("before", model, tokens)
    axes[0].set(xlabel="step", ylabel="chance of the right word", title="weekdays: to forget")
    axes[1].set(xlabel="step", title="months: to retain")
    axes[0].legend()
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    main(*sys.argv[1:2])
