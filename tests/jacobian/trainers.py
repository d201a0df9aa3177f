"""One small job under three trainers: plain SGD, with two micro-batches to a step.

Each recipe trains `model` on `reduce(losses)`, on all ranks of the job if there is one.
"""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests.jacobian.reference import as_matrix, loop_rows

BATCH, ACCUMULATION, RATE = 4, 2, 0.05


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).float()
        self.dtypes = set()

    def forward(self, x, y):
        output = self.layers(x)
        self.dtypes.add(output.dtype)
        return {"near": (output - y).square().mean(), "far": (output + 2 * y).square().mean()}


def samples():
    return [{"x": x, "y": x.sum(0, keepdim=True)} for x in torch.randn(32, 4, dtype=torch.float32)]


def movement_by_hand(model, data, aggregator, ranks):
    twin, size = copy.deepcopy(model).double(), BATCH * ranks
    params, updates = list(twin.parameters()), []
    start = nn.utils.parameters_to_vector(params).detach()
    for at, batch in enumerate(DataLoader(data, size), 1):
        losses = twin(batch["x"].double(), batch["y"].double())
        updates.append(aggregator(as_matrix(loop_rows(list(losses.values()), params))))
        if at % ACCUMULATION == 0:
            nn.utils.vector_to_parameters(start - RATE * sum(updates) / ACCUMULATION, params)
    return -RATE * sum(updates) / ACCUMULATION


def _forget_accelerates_settings():
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(reset_partial_state=True)


def hugging_face(model, data, reduce, precision, folder):
    transformers = pytest.importorskip("transformers")
    _forget_accelerates_settings()

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return reduce(model(**inputs))

    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        bf16=precision == "bf16",
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATION,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.model_accepts_loss_kwargs = False
    trainer.train()


def accelerate(model, data, reduce, precision, folder):
    _forget_accelerates_settings()
    accelerator = pytest.importorskip("accelerate").Accelerator(
        cpu=True, mixed_precision=precision, gradient_accumulation_steps=ACCUMULATION
    )
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, BATCH))
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(reduce(model(**batch)))
            optimizer.step()
            optimizer.zero_grad()


def lightning(model, data, reduce, precision, folder):
    library = pytest.importorskip("lightning.pytorch")

    class Module(library.LightningModule):
        def training_step(self, batch):
            return reduce(self.model(**batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    options, sampler = {"precision": "bf16-mixed" if precision == "bf16" else "32"}, None
    if precision == "fp16":  # on a CPU, Lightning would otherwise switch to bf16
        scaler = torch.amp.GradScaler("cpu", 256.0)
        options = {"plugins": [library.plugins.MixedPrecision("16-mixed", "cpu", scaler)]}
    if dist.is_initialized():
        options |= {"strategy": "ddp", "devices": dist.get_world_size()}
        sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
    (module := Module()).model = model
    library.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=ACCUMULATION,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    ).fit(module, DataLoader(data, BATCH, sampler=sampler))


RECIPES = [hugging_face, accelerate, lightning]
