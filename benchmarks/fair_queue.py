"""The queue: how soon a freed GPU is taken, what waiting costs, and a stress run.

It takes every free GPU for the while, with leases of its own that nobody else sees, and never
starts CUDA. Run it on a GPU server, or on the stand-in:

python -c 'import json; print(json.dumps({"devices": [{}] * 8}))' > idle8.json
PYTHONPATH=tests python -m standin run idle8.json python benchmarks/fair_queue.py
"""

import argparse
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import nbgpu

# Says which GPU it got, and holds it until its input closes.
HOLD = "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exec cat"
# The peer is the loop that people write for themselves, at the rate of the queue's front.
POLLER = """
import time, pynvml
pynvml.nvmlInit()
handles = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
print(flush=True)
while True:
    for handle in handles:
        pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    time.sleep(0.15)
"""


@contextmanager
def started(*command):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, *command], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def submit(stack, *command):
    """Start a job, and return once it has a GPU or a place in the queue."""
    job = stack.enter_context(started("-m", "nbgpu", "run", "--wait", "--", *command))
    job.stderr.readline()
    return job


def core_share(processes, seconds):
    def used():  # schedstat counts nanoseconds, where the usual clock has ticks of 10 ms
        files = (Path(f"/proc/{process.pid}/schedstat") for process in processes)
        return sum(int(file.read_text().split()[0]) for file in files) / 1e9

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def hand_over(holders, waiters, count):
    """Free `count` GPUs together. Return the seconds until the last is running its next job."""
    began = time.perf_counter()
    for _ in range(count):
        holders.pop(0).stdin.close()
    for _ in range(count):
        holders.append(waiters.pop(0))
        holders[-1].stdout.readline()
    return time.perf_counter() - began


def cost_and_latency(gpus, length, seconds):
    pause = random.Random(0)
    with ExitStack() as stack:
        holders = [submit(stack, *HOLD) for _ in range(gpus)]
        waiters = [submit(stack, *HOLD) for _ in range(length)]
        peer = stack.enter_context(started("-c", POLLER))
        peer.stdout.readline()
        ours, theirs = core_share(waiters, seconds), length * core_share([peer], seconds / 2)
        print(f"{length} waiters use {ours:.1%} of a core; as many pynvml loops use {theirs:.1%}")

        def after_a_pause(count):
            time.sleep(pause.uniform(0.6, 0.8))
            return hand_over(holders, waiters, count)

        single = [after_a_pause(1) for _ in range(min(12, length // 4))]
        print(
            f"a freed GPU runs the next job after {statistics.median(single):.2f} s "
            f"(the slowest of {len(single)}: {max(single):.2f} s)"
        )
        if (together := min(gpus, len(waiters))) > 1:
            print(f"{together} freed together all do after {after_a_pause(together):.2f} s")


class Entry(NamedTuple):
    """What a job of the stress run notes when it starts."""

    number: int
    pid: int
    clash: int  # not 0 if another job was on its GPU
    served: int  # nanoseconds since the epoch
    gpu: str


def entries(diary):
    lines = map(str.split, diary.read_text().splitlines())
    return sorted(Entry(*map(int, numbers), gpu) for *numbers, gpu in lines)


def idle_times(ran, folder):
    """Yield the seconds from the end of each job that was not killed to the next on its GPU."""
    for gpu in {entry.gpu for entry in ran}:
        for job, following in pairwise(entry for entry in ran if entry.gpu == gpu):
            if (end := Path(folder, f"end{job.number}")).exists():
                yield (following.served - end.stat().st_mtime_ns) / 1e9


def stress(gpus, count, folder):
    """Queue `count` jobs, and kill a tenth at random moments. Return whether all went well."""
    chance, diary = random.Random(0), Path(folder, "diary")
    diary.touch()
    # Each job locks a file for its GPU, as an independent check that it is alone there. It notes
    # when its lease file was touched: which of two jobs then runs first is the scheduler's choice.
    script = f"""lease=$(find /proc/$PPID/fd -lname '*.v1' -perm -u+w 2>/dev/null)
        served=$(date -r "$lease" +%s%N) || exit
        exec 9>>{folder}/gpu$CUDA_VISIBLE_DEVICES; flock -n 9
        echo $0 $$ $? $served $CUDA_VISIBLE_DEVICES >>{diary}; sleep $1 9>&-; : >{folder}/end$0"""
    with ExitStack() as stack:
        holders = [submit(stack, *HOLD) for _ in range(gpus)]
        jobs = [
            submit(stack, "sh", "-c", script, str(n), f"{chance.uniform(0.1, 0.5):.2f}")
            for n in range(count)
        ]
        victims = chance.sample(range(count), count // 10)
        # Half are killed as they run, the rest somewhere in the queue.
        due = {n: n if chance.random() < 0.5 else chance.randint(0, n) for n in victims}
        began = time.perf_counter()
        for holder in holders:
            holder.stdin.close()
        while any(job.poll() is None for job in jobs):
            pids = {entry.number: entry.pid for entry in entries(diary)}
            for n in [n for n in due if max(pids, default=-1) >= due[n]]:
                del due[n]
                if n in pids and chance.random() < 0.5 and jobs[n].poll() is None:
                    with suppress(ProcessLookupError):  # the command, and not nbgpu
                        os.kill(pids[n], signal.SIGKILL)
                else:
                    jobs[n].kill()
            time.sleep(0.05)
        seconds = time.perf_counter() - began
    ran = entries(diary)
    clashes = sum(bool(entry.clash) for entry in ran)
    finished = {entry.number for entry in ran if jobs[entry.number].returncode == 0}
    lost = len(set(range(count)) - finished - set(victims))
    overtaken = sum(later.served < earlier.served for earlier, later in pairwise(ran))
    killed = sum(job.returncode == -signal.SIGKILL for job in jobs)
    print(
        f"{count} jobs in {seconds:.0f} s, {killed} killed: "
        f"{clashes} on one GPU together, {lost} lost, {overtaken} out of order"
    )
    if idle := list(idle_times(ran, folder)):
        median = statistics.median(idle)
        print(f"between them a GPU was idle for {median:.2f} s (the longest: {max(idle):.2f} s)")
    return not (clashes or lost or overtaken)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="12 waiters and at most 20 jobs")
    parser.add_argument("--waiters", type=int, metavar="N", help="only measure, with N waiters")
    parser.add_argument("--stress", type=int, metavar="N", help="only the stress run, of N jobs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NBGPU_LEASE_DIR"] = f"{folder}/leases"
        gpus = sum(not (device.unusable or device.busy) for device in nbgpu.list_devices())
        if not gpus or sys.platform != "linux":
            print("Left out: the queue needs Linux and a free GPU.")
            return 0
        print(f"Free GPUs: {gpus}")
        if not options.stress:
            length, seconds = (12, 2) if options.quick else (100, 8)
            cost_and_latency(gpus, options.waiters or length, seconds)
        jobs = options.stress or (min(20, 10 * gpus) if options.quick else 256)
        return 0 if options.waiters or stress(gpus, jobs, folder) else 1


if __name__ == "__main__":
    sys.exit(main())
