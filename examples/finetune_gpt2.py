"""Fine-tune distilgpt2 on Python's own documentation, with torch.optim and with tlx_optim.

Both runs have two groups, a warm-up, a cosine and a global clip. The tlx_optim run stops half way,
and a new model and optimizer go on from its checkpoint. The two losses are printed side by side.

    python examples/finetune_gpt2.py

Needs torch and transformers. It downloads 350 MB, and writes 1 GB to a temporary folder.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import tlx_optim

MODEL = "distilbert/distilgpt2"
LR, WEIGHT_DECAY, MAX_NORM = 1e-4, 0.1, 1.0


def load_model():
    # from_pretrained leaves dropout off, so that both runs see the same function.
    return AutoModelForCausalLM.from_pretrained(MODEL)


def load_batches(steps, length):
    """One sequence of `length` tokens for each step, from the text that help() shows."""
    words = " ".join(topics[name] for name in sorted(topics)).split()[: steps * length]
    tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join(words), verbose=False).input_ids
    return torch.tensor(tokens[: steps * length]).view(steps, 1, length)


def with_torch(batches, warmup):
    model = load_model()
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim > 1]},
        {
            "params": [weight for weight in model.parameters() if weight.ndim == 1],
            "weight_decay": 0,
        },
    ]
    opt = torch.optim.AdamW(groups, LR, weight_decay=WEIGHT_DECAY, fused=True)
    schedule = get_cosine_schedule_with_warmup(opt, warmup, len(batches))
    for batch in batches:
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        opt.step()
        opt.zero_grad()
        schedule.step()
        yield loss.item()


def with_tlx_optim(batches, warmup, checkpoint, stop):
    """Train up to step `stop` and save. If `checkpoint` exists, go on from there."""
    model = load_model()
    cosine = tlx_optim.lr.CosineAnnealingDecay(LR, len(batches) - warmup)
    schedule = tlx_optim.lr.LinearWarmup(cosine, warmup, 0, LR)
    opt = tlx_optim.AdamW(
        schedule,
        weight_decay=WEIGHT_DECAY,
        grad_clip=tlx_optim.ClipByGlobalNorm(MAX_NORM),
        params=tlx_optim.groups(model, dict.fromkeys(["*.bias", "*.ln_*"], {"weight_decay": 0})),
    )
    if checkpoint.exists():
        tlx_optim.load(checkpoint, opt, model)
    for batch in batches[opt.iterations : stop]:
        loss = opt.step(model(batch, labels=batch).loss)
        schedule.step()
        yield loss.item()
    if stop < len(batches):
        tlx_optim.save(checkpoint, opt, model)


def compare(steps, length):
    """The losses of the torch.optim run, and of the tlx_optim run."""
    batches, warmup = load_batches(steps, length), max(1, steps // 6)
    theirs = list(with_torch(batches, warmup))
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder) / "run.safetensors"
        ours = list(with_tlx_optim(batches, warmup, checkpoint, stop=steps // 2))
        ours += with_tlx_optim(batches, warmup, checkpoint, stop=steps)
    return theirs, ours


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=36)
    parser.add_argument("--length", type=int, default=32, help="tokens in a batch")
    args = parser.parse_args()
    if args.steps < 2 or args.length < 2:
        parser.error("--steps and --length must be at least 2")

    theirs, ours = compare(args.steps, args.length)
    print("step  torch.optim  tlx_optim")
    for step, (a, b) in enumerate(zip(theirs, ours)):
        print(f"{step:4}  {a:11.5f}  {b:9.5f}{'  resumed' if step == args.steps // 2 else ''}")
    print(f"Largest difference in loss: {max(abs(a - b) for a, b in zip(theirs, ours)):.1e}")


if __name__ == "__main__":
    main()
