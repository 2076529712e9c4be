"""Each plant as a plain loop, in Trainer and in Lightning. They need two stand-in GPUs."""

import io
import tempfile
import time

import torch
from torch import nn

import standin

STEPS, WORK_MS = 9, 80


class SlowToSave:
    def __reduce__(self):
        time.sleep(0.5)
        return int, ()


def start_slowly(_worker):
    time.sleep(0.4)


class Rows(torch.utils.data.Dataset):
    """On the GPU already, unless workers read them, so that no upload waits."""

    def __init__(self, plant):
        self.plant = plant
        self.row = torch.ones(8, dtype=torch.bfloat16).to("cpu" if plant == "workers" else "cuda")

    def __len__(self):
        return 3 if self.plant == "workers" else 64

    def __getitem__(self, index):
        if self.plant == "data":
            time.sleep(0.16)
        return {"x": self.row}


def loader(plant):
    workers = {"num_workers": 1, "worker_init_fn": start_slowly} if plant == "workers" else {}
    return torch.utils.data.DataLoader(Rows(plant), **workers)


class Model(nn.Module):
    def __init__(self, plant):
        super().__init__()
        self.plant, self.steps = plant, 0
        self.head = nn.Linear(8, 8, dtype=torch.bfloat16, device="cuda")
        self.table = torch.empty(2**28 * (plant == "uploads"))
        self.square = torch.empty(6144 * (plant == "float32"), 6144, device="cuda")

    def forward(self, x):
        match self.plant:
            case "forward":
                time.sleep(0.16)
            case "uploads":
                self.table.to(x.device)
            case "compile":
                torch.compiler.reset()
                x = torch.compile(lambda x: x + 1, backend="eager")(x)
            case "float32":
                self.square @ self.square
            case "empty-cache":
                torch.empty(2**26, device="cuda")
            case "small-kernels":
                for _ in range(400):
                    x = x + 1
            case "turns":
                with torch.cuda.device(1):
                    torch.cuda.current_stream().wait_stream(torch.cuda.current_stream(0))
                    standin.enqueue(WORK_MS)
                torch.cuda.current_stream().wait_stream(torch.cuda.current_stream(1))
        if self.plant not in ("small-kernels", "compile"):
            standin.enqueue(WORK_MS)
        return {"loss": self.head(x).sum()}

    def after_step(self):
        self.steps += 1
        if self.plant == "checkpoint" and self.steps % 3 == 0:
            torch.save(SlowToSave(), io.BytesIO())
        if self.plant == "library":
            import installed

            installed.upload_metrics()
        if self.plant == "reads":
            self.head.bias.sum().item()
        if self.plant == "empty-cache":
            torch.cuda.empty_cache()
        if self.plant in ("reads", "empty-cache"):
            time.sleep(0.06)  # which the device's work would hide


def loop(plant, steps=STEPS):
    model, batches = Model(plant), loader(plant)
    optimizer = torch.optim.SGD(model.parameters())

    def train():
        while model.steps < steps:
            for batch in batches:
                model(batch["x"].cuda())["loss"].backward()
                optimizer.step()
                optimizer.zero_grad()
                model.after_step()
                if model.steps == steps:
                    break

    return train


def trainer(plant, steps=STEPS):
    import transformers

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            model.after_step()

    quiet = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no"}
    quiet["disable_tqdm"] = True
    settings = transformers.TrainingArguments(
        tempfile.gettempdir(), max_steps=steps, logging_nan_inf_filter=False, **quiet
    )
    settings._n_gpu = 1  # or it would wrap the model in DataParallel
    made = transformers.Trainer(Model(plant), settings, callbacks=[AfterStep])
    made.get_train_dataloader = lambda: loader(plant)
    return made.train


def lightning(plant, steps=STEPS):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(plant)

        def training_step(self, batch):
            return self.model(**batch)

        def on_train_batch_end(self, *_):
            self.model.after_step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {f"enable_{each}": False for each in ("checkpointing", "progress_bar", "model_summary")}
    made, module = lightning.Trainer(max_steps=steps, devices=1, logger=False, **quiet), Module()
    return lambda: made.fit(module, loader(plant))
