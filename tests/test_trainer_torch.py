"""Real torch trainers: ours trains as torch.optim does, and a stopped run resumes to the bit."""

import copy

import accelerate
import lightning
import pytest
import torch
import transformers

import tlx_optim
import tlx_optim.torch as optim
from tests.trainer_kit import START, X, Y

pytestmark = pytest.mark.filterwarnings("ignore:.*(pin_memory|num_workers|does not have many)")
OPTIONS = {"lr": 0.1, "weight_decay": 0.1}
ROWS = [{"x": x, "labels": y} for x, y in zip(X.reshape(-1, 3), Y.reshape(-1, 2))]


def through_to_native(params, **options):
    return tlx_optim.to_native(tlx_optim.AdamW(params=list(params), **options))


each_front = pytest.mark.parametrize("build", [optim.AdamW, through_to_native])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = (torch.nn.Parameter(torch.tensor(start)) for start in START)

    def forward(self, x, labels):
        return {"loss": ((x @ self.weight + self.bias - labels) ** 2).mean()}


def assert_resumes(run, build):
    """`run(build, resume)` trains to the end, and saves half way."""
    wanted = run(torch.optim.AdamW, False)
    whole = run(build, False)
    torch.testing.assert_close(whole, wanted)
    torch.testing.assert_close(run(build, True), whole, rtol=0, atol=0)
    assert not torch.allclose(whole["bias"], torch.tensor(START[1]), atol=0.05)


def transformers_arguments(folder, **options):
    return transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=8,
        save_steps=4,
        warmup_steps=2,
        weight_decay=0.1,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **options,
    )


@pytest.mark.parametrize(
    ("build", "how"),
    [(optim.AdamW, "class"), (optim.AdamW, "object"), (through_to_native, "object")],
)
def test_transformers(build, how, tmp_path):
    def run(build, resume):
        model = Model()
        if how == "class":
            given = {"optimizer_cls_and_kwargs": (build, {"lr": 0.1})}
        else:
            given = {"optimizers": (build(model.parameters(), **OPTIONS), None)}
        arguments = transformers_arguments(tmp_path)
        trainer = transformers.Trainer(model, arguments, train_dataset=ROWS, **given)
        trainer.train(resume_from_checkpoint=resume and str(tmp_path / "checkpoint-4"))
        return model.state_dict()

    assert_resumes(run, build)


def test_transformers_resumes_a_checkpoint_of_its_own_optimizer(tmp_path):
    """A GPT-2 has tied weights, and the Trainer's default is torch's fused AdamW."""
    config = transformers.GPT2Config(vocab_size=16, n_positions=4, n_embd=8, n_layer=1, n_head=2)
    torch.manual_seed(0)
    start = transformers.GPT2LMHeadModel(config)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (32, 4))]

    def run(resume=None, **given):
        arguments = transformers_arguments(tmp_path, learning_rate=0.01, adam_epsilon=1e-4)
        trainer = transformers.Trainer(copy.deepcopy(start), arguments, train_dataset=rows, **given)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.model.state_dict()

    wanted = run()
    got = run(str(tmp_path / "checkpoint-4"), optimizer_cls_and_kwargs=(optim.AdamW, {}))
    torch.testing.assert_close(got, wanted)


@each_front
def test_accelerate(build, tmp_path):
    def run(build, resume):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        optimizer = build((model := Model()).parameters(), **OPTIONS)
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=7)
        loader = torch.utils.data.DataLoader(ROWS, batch_size=4)
        model, optimizer, loader, scheduler = accelerator.prepare(
            model, optimizer, loader, scheduler
        )
        if resume:
            accelerator.load_state(tmp_path)
        for epoch in range(resume, 2):
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch)["loss"])
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            if epoch == 0:
                accelerator.save_state(tmp_path)
        if resume:
            tlx_optim.save(tmp_path / "portable", optimizer, model)
            tlx_optim.load(tmp_path / "portable", ours := tlx_optim.AdamW(), Model())
            assert ours.iterations == 6
        return model.state_dict()

    assert_resumes(run, build)


@each_front
@pytest.mark.filterwarnings("ignore:.*(exists and is not empty|LeafSpec)")
def test_lightning(build, tmp_path):
    def run(build, resume):
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = Model()

            def training_step(self, batch, index):
                return self.model(**batch)["loss"]

            def configure_optimizers(self):
                optimizer = build(self.parameters(), **OPTIONS)
                scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=7)
                return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

            def on_train_epoch_end(self):
                if self.current_epoch == 0:
                    assert len(self.optimizers().state) == 2
                elif resume:
                    tlx_optim.save(tmp_path / "portable", self.optimizers(), self)

        callbacks = lightning.pytorch.callbacks
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            accumulate_grad_batches=2,
            gradient_clip_val=1.0,
            callbacks=[
                callbacks.ModelCheckpoint(
                    tmp_path, "{epoch}", save_top_k=-1, enable_version_counter=False
                ),
                callbacks.LearningRateMonitor(log_momentum=True, log_weight_decay=True),
            ],
            logger=lightning.pytorch.loggers.CSVLogger(tmp_path),
            log_every_n_steps=1,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loader = torch.utils.data.DataLoader(ROWS, batch_size=4)
        trainer.fit(
            module := Module(), loader, ckpt_path=tmp_path / "epoch=0.ckpt" if resume else None
        )
        return module.model.state_dict()

    assert_resumes(run, build)
