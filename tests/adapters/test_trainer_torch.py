"""Real torch trainers: ours trains as torch.optim does, and a stopped run resumes to the bit."""

import copy
import multiprocessing
import os
import re
import signal
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import accelerate
import lightning
import pytest
import safetensors.torch
import torch
import transformers
from schedulefree import AdamWScheduleFree

import tlx_optim
import tlx_optim.torch as optim
from tests.helpers.trainer_kit import START, X, Y, new_weights, torch_loop

pytestmark = pytest.mark.filterwarnings("ignore:.*(pin_memory|num_workers|does not have many)")
OPTIONS = {"lr": 0.1, "weight_decay": 0.1}
ROWS = [{"x": x, "labels": y} for x, y in zip(X.reshape(-1, 3), Y.reshape(-1, 2))]


def through_to_native(params, **options):
    return tlx_optim.to_native(tlx_optim.AdamW(params=list(params), **options))


each_adapter = pytest.mark.parametrize("build", [optim.AdamW, through_to_native])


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


def transformers_arguments(folder, save_steps=4, **options):
    return transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=8,
        save_steps=save_steps,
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


@each_adapter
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


class LightningModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch, index):
        return self.model(**batch)["loss"]


@each_adapter
@pytest.mark.filterwarnings("ignore:.*(exists and is not empty|LeafSpec)")
def test_lightning(build, tmp_path):
    def run(build, resume):
        class Module(LightningModel):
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


class TorchsAverage(transformers.TrainerCallback):
    """torch's own EMA of a model, as it was after each step."""

    def __init__(self, model, decay):
        swa = torch.optim.swa_utils
        self._average = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(decay))
        self._average.update_parameters(model)
        self.after = {}

    def on_step_end(self, args, state, control, model, **_):
        self._average.update_parameters(model)
        self.after[state.global_step] = copy.deepcopy(self._average.module.state_dict())


def evaluating_trainer(folder, build, *, best=False, callbacks=None):
    """It evaluates and saves at the steps 3, 6 and 8. The best model is that of step 3."""
    arguments = transformers_arguments(
        folder,
        save_steps=3,
        eval_strategy="steps",
        eval_steps=3,
        lr_scheduler_type="constant_with_warmup",
        load_best_model_at_end=best,
        metric_for_best_model="loss",
        greater_is_better=True,
    )
    model = Model()
    return transformers.Trainer(
        model,
        arguments,
        train_dataset=ROWS,
        eval_dataset=ROWS,
        optimizers=(build(model.parameters(), **OPTIONS), None),
        callbacks=callbacks,
    )


def evaluations(trainer):
    return [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]


def saved_model(folder):
    return safetensors.torch.load_file(Path(folder, "model.safetensors"))


AVERAGING = {"schedule-free": optim.ScheduleFreeAdamW, "ema": partial(optim.AdamW, ema=0.7)}


@pytest.mark.parametrize("best", [False, True], ids=["last", "best"])
def test_transformers_evaluates_and_saves_as_with_the_schedulefree_package(best, tmp_path):
    def run(build, folder):
        (trainer := evaluating_trainer(folder, build, best=best)).train()
        trainer.evaluate()
        trainer.save_model(folder / "final")
        models = ["checkpoint-3", "checkpoint-6", "checkpoint-8", "final"]
        return torch.tensor(evaluations(trainer)), [saved_model(folder / name) for name in models]

    losses, models = run(optim.ScheduleFreeAdamW, tmp_path / "ours")
    torch.testing.assert_close((losses, models), run(AdamWScheduleFree, tmp_path / "theirs"))
    torch.testing.assert_close(models[-1], models[0 if best else 2], rtol=0, atol=0)


@pytest.mark.parametrize("best", [False, True], ids=["last", "best"])
def test_transformers_evaluates_and_saves_the_average_of_ema(best, tmp_path):
    plain = evaluating_trainer(tmp_path / "theirs", torch.optim.AdamW)
    plain.add_callback(average := TorchsAverage(plain.model, 0.7))
    plain.train()
    (trainer := evaluating_trainer(tmp_path, AVERAGING["ema"], best=best)).train()
    trainer.evaluate()
    trainer.save_model(tmp_path / "final")
    folders = ["checkpoint-3", "checkpoint-6", "checkpoint-8", "final"]
    for step, folder, loss in zip(
        [3, 6, 8, 3 if best else 8], folders, evaluations(trainer), strict=True
    ):
        torch.testing.assert_close(saved_model(tmp_path / folder), average.after[step])
        (model := Model()).load_state_dict(average.after[step])
        assert loss == pytest.approx(model(torch.tensor(X), torch.tensor(Y))["loss"].item())


@pytest.mark.parametrize("strategy", ["steps", "epoch", "no"])
def test_the_manuals_callback_saves_the_average_with_no_evaluation(strategy, tmp_path):
    page = (Path(__file__).parents[2] / "docs/trainers.md").read_text()
    names = {"TrainerCallback": transformers.TrainerCallback}
    exec(re.search(r"^class SaveTheAverage.*?(?=```)", page, re.S | re.M)[0], names)
    model, arguments = Model(), transformers_arguments(tmp_path, save_strategy=strategy)
    callbacks = [average := TorchsAverage(model, 0.7), names["SaveTheAverage"]()]
    optimizers = AVERAGING["ema"](model.parameters(), **OPTIONS), None
    trainer = transformers.Trainer(
        model, arguments, train_dataset=ROWS, optimizers=optimizers, callbacks=callbacks
    )
    trainer.train()
    trainer.save_model(tmp_path / "checkpoint-8")
    for step in {"steps": [4, 8], "epoch": [6, 8], "no": [8]}[strategy]:
        saved = saved_model(tmp_path / f"checkpoint-{step}")
        torch.testing.assert_close(saved, average.after[step])


class Kill(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 5:
            os.kill(os.getpid(), signal.SIGKILL)


def train_until_killed(folder, case):
    evaluating_trainer(folder, AVERAGING[case], callbacks=[Kill()]).train()


@pytest.mark.parametrize("case", AVERAGING)
@pytest.mark.parametrize("is_killed", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_transformers_resumes_an_averaging_run_to_the_bit(case, is_killed, tmp_path):
    (unbroken := evaluating_trainer(tmp_path / "unbroken", AVERAGING[case])).train()
    folder = tmp_path / ("killed" if is_killed else "unbroken")
    if is_killed:
        process = multiprocessing.get_context("spawn").Process(
            target=train_until_killed, args=(folder, case)
        )
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    resumed = evaluating_trainer(folder, AVERAGING[case])
    resumed.train(resume_from_checkpoint=is_killed or str(folder / "checkpoint-3"))
    assert evaluations(resumed) == evaluations(unbroken)
    for _ in ("the averages", "the trained weights"):
        got, wanted = (each.model.state_dict() for each in (resumed, unbroken))
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)
        resumed.optimizer.train()
        unbroken.optimizer.train()


@pytest.mark.filterwarnings("ignore:.*LeafSpec")
def test_lightning_validates_the_average_between_eval_and_train():
    def run(build):
        losses = []

        class Module(LightningModel):
            def validation_step(self, batch, index):
                losses.append(self.model(**batch)["loss"])

            def on_train_batch_start(self, batch, index):
                self.optimizers().train()

            def on_validation_start(self):
                self.optimizers().eval()

            def configure_optimizers(self):
                return build(self.parameters(), **OPTIONS)

        loader = torch.utils.data.DataLoader(ROWS, batch_size=8)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True)
        trainer.fit(Module(), loader, loader)
        return losses

    torch.testing.assert_close(run(optim.ScheduleFreeAdamW), run(AdamWScheduleFree))


def test_an_lr_scale_that_timms_scheduler_applies_counts_once(monkeypatch):
    # Its schedulers alone, as the rest of timm needs torchvision.
    package, (folder,) = ModuleType("timm_schedulers"), find_spec("timm").submodule_search_locations
    package.__path__ = [f"{folder}/scheduler"]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    cosine = import_module("timm_schedulers.cosine_lr").CosineLRScheduler

    def run(library):
        weights = new_weights(tlx_optim.get_backend("torch"))
        groups = [{"params": [x], "lr_scale": scale} for x, scale in zip(weights, (0.1, 1.0))]
        scheduler = cosine(optimizer := library.SGD(groups, lr=0.1), 6, warmup_t=2)
        for epoch in range(6):
            torch_loop(optimizer, weights, [epoch])
            scheduler.step(epoch + 1)
        return weights

    torch.testing.assert_close(run(optim), run(torch.optim))
