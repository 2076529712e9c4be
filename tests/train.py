"""Train a GPT-2 under the three magics, and check them against PyTorch's own figures.

This is the `training` part of scripts/gpu-report: python tests/train.py TRACE_FILE
"""

import sys

from IPython.core.interactiveshell import InteractiveShell

STEPS = 20
SET_UP = f"""
import torch, models
gpu = torch.cuda.is_available()
model = models.gpt2(layers=4, width=512) if gpu else models.gpt2()
trainer = models.trainer(steps={STEPS}, batch=256 if gpu else 4, model=model)
trainer.train()
"""
# What PyTorch itself says of the same work.
REFERENCE = """
torch.cuda.reset_peak_memory_stats()
trainer.train()
peak = torch.cuda.max_memory_allocated()
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    trainer.train()
on_gpu = [event for event in profile.events() if event.device_type.name == "CUDA"]
busy = sum(event.device_time for event in on_gpu if not event.is_user_annotation) / 1e6
"""


def main(trace_file):
    shell = InteractiveShell.instance()

    def run(*cells):
        for cell in cells:
            print(f"\n>>> {cell.strip()}")
            shell.run_cell(cell, store_history=True).raise_error()

    run("%load_ext nbgpu", "%gpu auto", SET_UP)
    for magic in ("gputime -v plain", "gputime --trace -v traced", "gpumem --lines -v memory"):
        run(f"%%{magic}\ntrainer.train()")
    plain, traced, memory = (shell.user_ns[name] for name in ("plain", "traced", "memory"))
    traced.trace.save(trace_file)
    assert traced.trace.steps.count == STEPS, f"counted {traced.trace.steps.count} steps"
    summary = f"--trace took {traced.total / plain.total:.2f} times as long"

    if shell.user_ns["gpu"]:
        run(REFERENCE)
        peak = memory.peak / shell.user_ns["peak"]
        busy = STEPS * sum(phase.device for phase in traced.trace.phases) / shell.user_ns["busy"]
        summary += f"; of PyTorch's figures, peak {peak:.1%} and busy time {busy:.1%}"
        assert abs(peak - 1) < 0.02 and abs(busy - 1) < 0.2, summary
    print(summary)


if __name__ == "__main__":
    main(sys.argv[1])
