"""Tiny models and data, built from configurations so that nothing is downloaded.

Each library is imported by the function that needs it: the rest needs only PyTorch.
"""

import os
import tempfile
import time

import torch
from torch import nn

import standin

VOCABULARY = 64
LENGTH = 16
CLASSES = 4


class Samples(torch.utils.data.Dataset):
    """A dataset in which reading a sample takes `delay` seconds."""

    def __init__(self, count=64, delay=0):
        self.count, self.delay = count, delay

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.delay:
            time.sleep(self.delay)
        return self.sample(index)


class Images(Samples):
    def sample(self, index):
        return torch.full((3, 16, 16), index / self.count), index % CLASSES


class Tokens(Samples):
    def sample(self, index):
        tokens = torch.arange(index, index + LENGTH) % VOCABULARY
        return {"input_ids": tokens, "labels": tokens}


class ConvNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.blocks = nn.Sequential(
            nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU()),
            nn.Sequential(nn.Conv2d(width, width, 3), nn.BatchNorm2d(width), nn.ReLU()),
        )
        self.head = nn.Linear(width, CLASSES)

    def forward(self, images):
        return self.head(self.blocks(images).mean(dim=(2, 3)))


def train(model, steps=8, batch=4, delay=0):
    """Train a ConvNet in a plain loop, as a user's own module would."""
    where = next(model.parameters()).device
    optimizer = torch.optim.AdamW(model.parameters())
    for images, labels in torch.utils.data.DataLoader(Images(steps * batch, delay), batch):
        loss = nn.functional.cross_entropy(model(images.to(where)), labels.to(where))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def gpt2(layers=2, width=32):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": VOCABULARY, "n_layer": layers, "n_embd": width, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
    return GPT2LMHeadModel(config)


def trainer(steps=8, batch=4, delay=0, model=None, **arguments):
    """Return Hugging Face's Trainer, ready for `train()`. `arguments` are TrainingArguments."""
    from transformers import Trainer, TrainingArguments

    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    settings = TrainingArguments(
        output_dir=tempfile.gettempdir(),  # nothing is written
        max_steps=steps,
        per_device_train_batch_size=batch,
        **quiet | {"dataloader_pin_memory": torch.cuda.is_available()} | arguments,
    )
    return Trainer(model or gpt2(), settings, train_dataset=Tokens(steps * batch, delay))


def generate(model, tokens=8):
    """Have a GPT-2 write `tokens` tokens, one forward pass each."""
    prompt = torch.ones(1, 4, dtype=torch.long).to(model.device)
    return model.generate(prompt, max_new_tokens=tokens, do_sample=False, **ending(4 + tokens))


def ending(length):
    """Return what `generate` needs to stop at `length` tokens where no kernel decides it."""

    def criterion(tokens, scores):
        standin.answer(tokens.shape[1] >= length)
        return False

    on_standin = "STANDIN_STATE" in os.environ and torch.cuda.is_initialized()
    return {"stopping_criteria": [criterion]} if on_standin else {}


def lightning(steps=8, batch=4, delay=0, **arguments):
    """Return Lightning's Trainer and a module for its `fit`. Such a Trainer fits only once."""
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = ConvNet()

        def training_step(self, batch, index):
            images, labels = batch
            return nn.functional.cross_entropy(self.net(images), labels)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(Images(steps * batch, delay), batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet |= {"enable_model_summary": False}
    return lightning.Trainer(max_steps=steps, devices=1, **quiet | arguments), Classifier()
