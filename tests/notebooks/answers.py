"""Answers that learners give, by notebook and exercise, with what the check should say to each.

An answer is a whole cell, or pairs of (old, new) text to replace in the printed solution.
"""

from dataclasses import dataclass
from textwrap import dedent

CORRECT = "✓ Correct."


@dataclass(frozen=True)
class Answer:
    verdict: str  # a regular expression
    parts: tuple

    def code(self, solution):
        if len(self.parts) == 1:
            return dedent(self.parts[0])
        for old, new in zip(self.parts[::2], self.parts[1::2], strict=True):
            assert old in solution, f"the solution no longer has {old!r}"
            solution = solution.replace(old, new)
        return solution


def right(*parts):
    return Answer(f"^{CORRECT}", parts)


def wrong(hint, *parts):
    return Answer(f"(?s)^✗ Not yet. .*{hint}", parts)


def defines(signature):
    """Return a function that makes a cell out of the lines of this function's body."""
    return lambda *lines: "\n    ".join([f"def {signature}:", *lines])


PIXEL = "x[(row + i) * width + column + j]"
size = defines("output_size(n, k, mode, stride)")
PADDED = "n += 2 * (k - 1) * (mode == 'full')"
STEP = "return estimate - gradient"

CONVOLUTION = [
    [
        right("float best = x[row * width + column]", "float best = 0"),
        right(f"best = fmaxf(best, {PIXEL})", f"if ({PIXEL} > best) best = {PIXEL}"),
        wrong(
            r"Output \(\d, \d\) is \d+, and should be \d+. Its window is\n\[\[.*outside the window",
            *("(row + i) * width", "(row + i) * (width - 2)"),
        ),
        wrong("outside the window", "(row + i)", "(row + i - 1)", "+ j]", "+ j - 1]"),
        wrong("outside the window", "< 3", "<= 3"),
        wrong(r"misses .*\[\(0, 2\), \(1, 2\), \(2, 0\), \(2, 1\), \(2, 2\)\]", "< 3", "< 2"),
        wrong("darkest", "fmaxf", "fminf"),
        wrong("no pixel at all", f"best = fmaxf(best, {PIXEL})", f"best += {PIXEL}"),
        wrong(r"no effect.*\n +for \(int j", "best = fmaxf", "fmaxf"),
        wrong(r"not end.*\n +for \(int j", "j++", "i++"),
        wrong("forgets", f"fmaxf(best, {PIXEL})", PIXEL),
        wrong("writes outside y", "if (index >= (height - 2) * (width - 2)) return;", ""),
        wrong("never written", "y[index]", "y[threadIdx.x]"),
    ],
    [
        right(size(PADDED, "return len(range(0, n - k + 1, stride))")),
        right(size(PADDED, "return np.ceil((n - k + 1) / stride)")),
        wrong("is 5, and should be 6. Count the places", "// stride + 1", "// stride"),
        wrong("each of the two sides", "2 * padding", "padding"),
        wrong("keeps the first position", size(PADDED, "return (n - k + 1) // stride")),
        wrong("divide with //", "//", "/"),
        wrong("Return the size", "return", "size ="),
        wrong("as one number", size("return n - k + 1, n - k + 1")),
    ],
    [
        right(STEP, "estimate -= gradient\n    return estimate"),
        right(STEP, "shaken[:] = 0\n    return np.clip(estimate - 1.5 * gradient, 0, 1)"),
        right(STEP, "return estimate - 0.5 * gradient"),
        wrong("grew.*step up the gradient", STEP, "return estimate + gradient"),
        wrong("grew.*step size of 3 is too large", STEP, "return estimate - 3 * gradient"),
        wrong("step size of 0.01 is too small", STEP, "return estimate - 0.01 * gradient"),
        wrong("hardly moves", STEP, "return estimate - gradient / residual.size"),
        wrong("along the residual", STEP, "return estimate - residual"),
        wrong("not along the gradient", "to_device(residual)", "to_device(estimate)"),
        wrong("returns NoneType", STEP, "estimate -= gradient"),
        wrong("returns float64", STEP, "return estimate - gradient.astype(float)"),
    ],
]

workers = defines("for_workers(seed, count)")
JUMP = "kernels.Generator(seed).jumped(worker)"
spread = defines("spread_out(generator, n)")
JITTER = "generator.uniform(n).get()"
eight = defines("chance_of_eight(digits, strokes)")
LIT = "digits[all_lit, 8].mean()"

SAMPLING = [
    [
        right("jumped(worker)", "jumped(1000 * worker + 1)"),
        right(
            workers(
                "made = [kernels.Generator(seed=seed)]",
                "while len(made) < count: made.append(made[-1].jumped())",
                "return made",
            )
        ),
        right(JUMP, "kernels.Generator(np.random.default_rng([seed, worker]).integers(1, 1e9, 6))"),
        right(JUMP, "kernels.Generator(1000 * seed + worker)"),
        wrong("Worker 1 .* 7 .* worker 0 .* 8", JUMP, "kernels.Generator(seed + worker).jumped()"),
        wrong("very numbers", JUMP, "kernels.Generator(seed * (worker + 1))"),
        wrong("very numbers", JUMP, "kernels.Generator().jumped(seed + worker)"),
        wrong("follow|twice worker 1", JUMP, "kernels.Generator([seed] * 5 + [1 + 999 * worker])"),
        wrong("share 100%", workers("return [kernels.Generator(seed)] * count")),
        wrong("share", JUMP, "kernels.Generator(seed, substreams=100 + worker)"),
        wrong("needs a kernels.Generator", JUMP, "np.random.default_rng([seed, worker])"),
        wrong("gives 4 generators", "range(count)", "range(4)"),
        wrong("Use the seed", "Generator(seed)", "Generator()"),
        wrong("should give the same", "jumped(worker)", "jumped(np.random.randint(2**30))"),
    ],
    [
        right(JITTER, "generator.uniform(1).item()"),  # one offset for all: systematic sampling
        right(spread(f"return list(np.linspace(0, 1, n + 1)[:-1] + {JITTER} / n)[::-1]")),
        wrong("same numbers", JITTER, "0.5"),
        wrong(
            "same numbers",
            spread(f"return np.linspace(0, 1, n, endpoint=False)[np.argsort({JITTER})]"),
        ),
        wrong("gave 1, ", spread(f"return np.linspace(0, 1, n)[np.argsort({JITTER})]")),
        wrong("quarters", JITTER, "generator.normal(n, mean=0.5, std=0.1).get()"),
        wrong("should get one each|at least 0", JITTER, "generator.normal(n).get()"),
        wrong("should get one each", spread(f"return np.sort({JITTER})")),
        wrong("below 1", ") / n", ")"),
        wrong("returns None", "return", "numbers ="),
        wrong("from `generator`", JITTER, "np.random.random(n)"),
    ],
    [
        right(eight("return np.mean(digits.argmax(1)[strokes.sum(1) == 7] == 8)")),
        right(
            eight("digits *= strokes.prod(1)[:, None]", "return digits[:, 8].sum() / digits.sum()")
        ),
        wrong(
            r"gives 0.0\d+, and should give 0.8\d+. .*Divide by",
            LIT,
            "(digits[:, 8] * all_lit).mean()",
        ),
        wrong("Turn the question round", LIT, "all_lit[digits[:, 8] == 1].mean()"),
        wrong("any stroke", "strokes.all", "strokes.any"),
        wrong("another digit. Take column 8", ", 8]", ", 9]"),
        wrong("all ten columns.*one-hot", ", 8]", "]"),
        wrong("the number 8.*one-hot", LIT, "(digits[all_lit] == 8).mean()"),
        wrong("raises ValueError.*one-hot", LIT, "((digits == 8) & all_lit).mean()"),
        wrong("a count", ".mean()", ".sum()"),
        wrong("in percent", LIT, f"100 * {LIT}"),
        wrong("chance that all strokes are lit", LIT, "all_lit.mean()"),
        wrong("an array of shape", ".mean()", ""),
        wrong("Use the arguments", LIT, "0.836"),
    ],
]

timer = defines("my_timer(function)")
WAIT, START, CALL = "nbgpu.synchronize()", "start = perf_counter()", "function()"
STOP = "return perf_counter() - start"
WITH_TIMER = "with nbgpu.timer() as t: function()", "return t.total"
ONCE = f"def once(): {WAIT}; {START}; {CALL}; {WAIT}; {STOP}"
PREEMPTED = "__import__('threading').Event().wait(0.3)"
log = defines("train_and_log()")
READ = "[loss.item() for loss in losses]"
BATCHED = "kernels.conv2d(pictures, weights)"
CURVE = "array * array * (3 - 2 * array)"
QUARTILES = "np.percentile(new, 75) < np.percentile(old, 25)"
RATIOS = "np.median([once(old) / once(new) for _ in range(7)])"
ANSWERS_DIFFER = "not np.allclose(old(x).get(), new(x).get())"

TIMING = [
    [
        right(timer(*WITH_TIMER)),
        right(timer(START, CALL, "x[0].item()", STOP)),
        wrong("after the call", timer(WAIT, START, CALL, STOP)),
        wrong(
            "before you read the clock",
            timer(START, CALL, "t = perf_counter()", WAIT, "return t - start"),
        ),
        wrong("Return the seconds", STOP, "return 1e3 * (perf_counter() - start)"),
        wrong("no longer than the device", WAIT, "sleep(0.2)"),
        wrong("returns NoneType", "return", "seconds ="),
        right(timer("import time", "t = time.time()", CALL, WAIT, "return time.time() - t")),
        right(
            "from time import monotonic as now\n"
            + timer("t = now()", CALL, WAIT, "return now() - t")
        ),
        wrong(
            "cannot follow that clock", timer("t = os.times()[4]", CALL, "return os.times()[4] - t")
        ),
        # A busy machine takes the core away at the worst moment.
        right(WAIT, f"{WAIT}; {PREEMPTED}"),
        wrong("after the call", WAIT, PREEMPTED),
    ],
    [
        right(timer(*WITH_TIMER)),
        right(timer("x[0].item()", START, CALL, WAIT, STOP)),
        wrong("before you start the clock", timer(START, WAIT, CALL, WAIT, STOP)),
        wrong("Keep the wait after", timer(WAIT, START, CALL, STOP)),
    ],
    [
        right(timer("return nbgpu.benchmark(function).total")),
        right(timer(ONCE, "return np.median([once() for _ in range(3)])")),
        right(timer(ONCE, "return np.mean([once() for _ in range(4)][1:])")),
        wrong(
            "first call is in your result",
            timer(ONCE, "return np.mean([once() for _ in range(20)])"),
        ),
        wrong("still in the queue", timer(WAIT, CALL, START, CALL, WAIT, STOP)),
        wrong("seconds of one call", timer(ONCE, "once()", "return once() + once()")),
        wrong("before you stop the clock", timer(CALL, WAIT, START, CALL, STOP)),
    ],
    [
        right(READ, "list(np.concatenate([loss.get() for loss in losses]))"),
        right(
            log(  # read each loss after the next load
                "history, loss = [], None",
                "for step in range(10):",
                "    load_batch()",
                "    if step: history.append(loss.item())",
                "    loss = train_step(step)",
                "return [*history, loss.item()]",
            )
        ),
        wrong(
            "during 0 of the 9",
            "losses.append(train_step(step))",
            "losses.append(train_step(step).get())",
        ),
        wrong("should be floats", READ, "losses"),
        wrong("0 loads and 10 steps", "load_batch()", "pass"),
        wrong("a list of 1, ", READ, "[losses[-1].item()]"),
        wrong("loss of step 0 is", READ, "[losses[-1].item()] * 10"),
    ],
    [
        right(BATCHED, f"{BATCHED}.get()"),
        right(
            BATCHED,
            "[y for i in (0, 250) for y in kernels.conv2d(pictures[i : i + 250], weights)]",
        ),
        wrong(
            "250 times",
            BATCHED,
            "[kernels.conv2d(pictures[i : i + 2], weights) for i in range(0, 500, 2)]",
        ),
        wrong(r"shape \(1, 6, 6\)", BATCHED, f"{BATCHED}[0]"),
        wrong("A pixel of picture", "weights)", "weights, flip=True)"),
    ],
    [
        right(CURVE, "array**2 * (np.full_like(array, 3) - 2 * array)"),
        right("smooth(kernels.to_device(array)).get()", "round_trip(array)"),
        wrong(
            "float64 array on the way",
            CURVE,
            "(array * array * (np.full(1000, 3.0) - 2 * array)).astype('f')",
        ),
        wrong("device_entry leaves its result", ".get()", ""),
        wrong("device_entry returns list", ".get()", ".tolist()"),
        wrong("device_entry returns float64", ".get()", ".get().astype(float)"),
        wrong("never calls smooth", "smooth(kernels.to_device(array)).get()", CURVE),
        wrong("numpy_entry turns", "3 - 2", "3 + 2"),
    ],
    [
        right(QUARTILES, "bool(np.quantile(old, 0.25) > np.quantile(new, 0.75))"),
        right(QUARTILES, "new.sort() or old.sort() or new[len(new) * 3 // 4] < old[len(old) // 4]"),
        wrong(
            "halves that overlap it says True.*75th percentile is 13",
            "np.percentile(new, 75)",
            "np.median(new)",
        ),
        wrong("halves that overlap", "np.percentile(old, 25)", "np.median(old)"),
        wrong("smaller than the noise", "75", "0.75", "25", "0.25"),
        wrong("one hiccup", QUARTILES, "max(new) < min(old)"),
        wrong("a clear gain", "<", ">"),
    ],
    [
        right(RATIOS, "np.divide(*np.min([(once(old), once(new)) for _ in range(5)], axis=0))"),
        wrong("divided by new's", "once(old) / once(new)", "once(new) / once(old)"),
        wrong("only queued", "(x)\n        nbgpu.synchronize()", "(x)", "range(7)", "range(3)"),
        wrong("hiccups", "np.median", "np.mean", "range(7)", "range(4)"),
        wrong("wrong answer.*should say None", "return None", "pass", "range(7)", "range(5)"),
        wrong("answers were equal", ANSWERS_DIFFER, "old(x) is not new(x).get()"),
        wrong(
            "take turns",
            RATIOS,
            "np.divide(*(np.median([once(f) for _ in range(5)]) for f in (old, new)))",
        ),
    ],
]

PREVIEW = "result[0, :10].copy()"
fallback = defines("step_with_fallback()")
FAILS = "try: return train_step(TOO_MUCH)"
STORED_ERROR = """
import sys
try: train_step(TOO_MUCH)
except MemoryError: sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
"""
MORNING = "precious, experiments = this_morning()\n"
DELETE = "pictures = filters = experiments = None\n"

MEMORY = [
    [
        right(PREVIEW, "result[0, :10].get()"),
        right(PREVIEW, "result[0, :10].tolist()"),
        wrong("160 MiB on the host", PREVIEW, "result.get()[0, :10]"),
        wrong("160 MiB on the device", PREVIEW, "result.copy()[0, :10]"),
        wrong("160 MiB on the device", f"{PREVIEW})", "result[0, :10]); del result"),
        wrong("5 MiB on the device", PREVIEW, "result[0].copy()[:10]"),
        wrong("five of 32 MiB", "block(32)", "block(1)"),
        wrong("A preview is", PREVIEW, "result[:10, 0].copy()"),
    ],
    [
        right(
            fallback(
                "for size in (TOO_MUCH, 8):",
                "    try: return train_step(size)",
                "    except MemoryError: continue",
            )
        ),
        right(
            fallback(
                "import traceback",
                FAILS,
                "except MemoryError as error:",
                "    traceback.clear_frames(error.__traceback__)",
                "    return train_step(8)",
            )
        ),
        wrong(
            "still holds 128 MiB",
            STORED_ERROR
            + fallback(FAILS, "except MemoryError: nbgpu.free_memory(); return train_step(8)"),
        ),
        wrong(
            "still holds",
            fallback(FAILS, "except MemoryError as e: kept = e", "return train_step(8)"),
        ),
        wrong(r"workspaces of \[8\]", fallback("return train_step(8)")),
        wrong("returns None", "return train_step(8)", "train_step(8)"),
    ],
    [
        right(f"{MORNING}precious = precious.get()\n{DELETE}nbgpu.free_memory();"),
        right(f"{MORNING}saved = precious.get()\n{DELETE}precious = saved\n%gpumem free"),
        wrong("is gone", f"{MORNING}del precious, experiments"),
        wrong("use .get", f"{MORNING}saved = precious.get()\ndel experiments"),
        wrong("Delete experiments", f"{MORNING}precious = precious.get()\n%gpumem free"),
        wrong("Free it last", f"{MORNING}%gpumem free\nprecious = precious.get()\n{DELETE}"),
        wrong("No variable holds them", f"{MORNING}precious = precious.get()\n{DELETE}block(8)"),
        wrong("has 10 numbers", f"{MORNING}precious = precious[:10].get()\n{DELETE}%gpumem free"),
        wrong("Delete backup", f"{MORNING}backup, precious = precious, precious.get()\n{DELETE}"),
    ],
]

ROWS = "np.stack([tokens[start : start + LENGTH + 1] for start in starts])"
batch = defines("make_batch(starts)")
KEEP, FETCH = "step(batch).detach()", "torch.stack(losses).tolist()"
validate = defines("validate(model, batches)")
gradients = defines("find_gradients(model, batch)")
PART = "(model(part) / 4).backward()"
mixed = defines("mixed_loss(model, batch)")

TRAINING = [
    [
        right(batch("return np.array([list(TEXT[s : s + LENGTH + 1]) for s in starts])")),
        right(ROWS, "tokens[starts[:, None] + np.arange(LENGTH + 1)]"),
        right("    return", f"    {PREEMPTED}\n    return"),
        wrong("Convert that once", "    return", "    tokens = np.array(list(TEXT))\n    return"),
        wrong("Convert that once", ROWS, "text_loop.slow_batch(starts)"),
        wrong(r"\(4, 64\), and should return int64 \(4, 65\)", "LENGTH + 1", "LENGTH"),
        wrong("returns uint8", "list(TEXT))", "list(TEXT), np.uint8)"),
        wrong("returns list", "np.stack", "list"),
        wrong("The row from 900 is", "in starts", "in sorted(starts)"),
    ],
    [
        right(KEEP, "step(batch)", FETCH, "[loss.item() for loss in losses]"),
        right(FETCH, "[float(loss) for loss in torch.stack(losses).cpu().numpy()]"),
        wrong("waits 7 times before the last step, in `cpu`", KEEP, f"{KEEP}.cpu()"),
        wrong("in `to`", KEEP, f"{KEEP}.to(device='cpu')"),
        wrong("in `to`", KEEP, f"{KEEP}.to(torch.device('cpu'))"),
        right(KEEP, f"{KEEP}.to(device, torch.float64)"),
        wrong("in `synchronize`", f"{KEEP})", f"{KEEP}); nbgpu.synchronize()"),
        wrong("in `__bool__`", f"{KEEP})", f"{KEEP}); assert losses[-1] < 9"),
        wrong("holds tensors", FETCH, "losses"),
        wrong("returns Tensor", ".tolist()", ""),
        wrong("the losses were", FETCH, "[losses[-1].item()]"),
    ],
    [
        right(validate("return [model(batch).detach() for batch in batches]")),
        right(validate("return [model(batch).item() for batch in batches]")),
        right("no_grad", "inference_mode", "return losses", "return torch.stack(losses)"),
        wrong(
            "4 of the 4 losses hold a graph",
            validate("return [model(b).clone() for b in batches]"),
        ),
        wrong("still off", "with torch.no_grad():", "if torch.set_grad_enabled(False):"),
        wrong("still off", "with torch.no_grad():", "if model.requires_grad_(False):"),
        wrong("still in eval mode", "model.train()", "pass"),
        wrong("calls backward", validate("model(batches[0]).backward()")),
        wrong("should return 4 losses", "return losses", "return sum(losses)"),
        wrong("The losses are", "model(batch)", "model(batches[0])"),
    ],
    [
        right(gradients("for row in batch: (model(row[None]) / len(batch)).backward()")),
        right(
            gradients(
                "for part in batch.chunk(2): model(part).backward()",
                "for weight in model.parameters(): weight.grad /= 2",
            )
        ),
        wrong("4 times the whole", " / 4", ""),
        wrong("no zero_grad between", PART, f"model.zero_grad(); {PART}"),
        wrong("weights change", PART, f"{PART}; torch.optim.SGD(model.parameters()).step()"),
        wrong("parts of one size", "4", "3"),
        wrong(
            "Split the batch",
            "from torch.utils.checkpoint import checkpoint\n"
            + gradients("checkpoint(model, batch, use_reentrant=False).backward()"),
        ),
        wrong("all of them", gradients("model(batch.chunk(4)[0]).backward()")),
        wrong(
            "before you start the next",
            gradients("(sum(map(model, batch.chunk(4))) / 4).backward()"),
        ),
        wrong("no gradients", ".backward()", ""),
    ],
    [
        right("@torch.autocast('cpu', HALF)\n" + mixed("return model(batch)")),
        right("device.type, HALF", "device_type='cpu'"),
        wrong("weights become torch.bfloat16", mixed("model.to(HALF)", "return model(batch)")),
        wrong("computes in torch.float32", mixed("return model(batch).to(HALF)")),
        wrong("computes in torch.float16", "HALF", "torch.float16"),
        wrong("call backward", "model(batch)", "model(batch).item()"),
        wrong("must stay whole", mixed("return model(batch.to(HALF))")),
        wrong("other rows", "model(batch)", "model(batches[0])"),
        wrong("given 0 times", "model(batch)", "trainer.model(batch)"),
        wrong("frees the graph", "return model(batch)", "y = model(batch); y.backward(); return y"),
        wrong("model into torch.float16", "model.half()\n" + mixed("return model(batch)")),
    ],
]

GUARDED = "if (i < n) x[i] += 1;"
ATOMIC = "atomicAdd(&counts[digits[i]], 1)"
BARRIER, LEFT = "  __syncthreads();\n", "left = tile[t - 1];"
SHUFFLE = "value += __shfl_down_sync(0xffffffff, value, distance);"

KERNEL_BUGS = [
    [
        right(GUARDED, "if (i >= n) return; x[i]++;"),
        right(GUARDED, "for (; i < n; i += gridDim.x * blockDim.x) x[i] += 1;"),
        wrong(r"n = 1000: .*x\[1000\].*i <= n.*last element", "i < n", "i <= n"),
        wrong("n = 300: .*last element", "i < n", "i < 1000"),
        wrong("last element", "i < n", "threadIdx.x < n"),
        wrong(r"\[999\] is 0, and should be 1", "i < n", "i < n - 1"),
        wrong("spare threads", GUARDED, "x[min(i, n - 1)] += 1;"),
    ],
    [
        right("&counts[digits[i]]", "counts + digits[i]"),
        right(
            f"if (i < n) {ATOMIC};",
            """__shared__ int own[10];
            if (threadIdx.x < 10) own[threadIdx.x] = 0;
            __syncthreads();
            if (i < n) atomicAdd(&own[digits[i]], 1);
            __syncthreads();
            if (threadIdx.x < 10) atomicAdd(&counts[threadIdx.x], own[threadIdx.x]);""",
        ),
        wrong(
            "atomicAdd alone",
            f"if (i < n) {ATOMIC}",
            "__syncthreads(); if (i < n) counts[digits[i]]++",
        ),
        wrong("atomicAdd alone", ATOMIC, "atomicExch(&counts[digits[i]], counts[digits[i]] + 1)"),
        wrong("Keep `if", "if (i < n) ", ""),
        wrong("add 1 to the count", "], 1)", "], digits[i])"),
    ],
    [
        right(BARRIER, "", "float left = 0;", "float left = 0; __syncthreads();"),
        right(BARRIER, "", "tile[t - 1]", "x[i - 1]"),
        wrong("between the write", BARRIER, "", "  tile[t] =", "  __syncthreads(); tile[t] ="),
        wrong("between the write", BARRIER, "", LEFT, f"{LEFT} __syncthreads();"),
        wrong("between the write", "__syncthreads", "__syncwarp"),
        wrong("outside the `if`", BARRIER, "", LEFT, f"{{ __syncthreads(); {LEFT} }}"),
        wrong(r"no effect.*\n +__syncthreads;", "__syncthreads()", "__syncthreads"),
        wrong("no left neighbour", "if (t > 0) ", ""),
    ],
    [
        right("row * side + column", "column + side * row"),
        right(
            "int column =", "int r =", "int row =", "int c =", "row * side + column", "c * side + r"
        ),
        wrong("32 transactions for each request", "row * side + column", "column * side + row"),
        wrong("same pixel", "x[row * side + column]", "x[column * side + row]"),
        wrong("same pixel", "threadIdx.y", "threadIdx.x"),
    ],
    [
        right("[32][33]", "[32][35]"),
        right(
            *("[32][33]", "[32][32]"),
            *("tile[threadIdx.y][threadIdx.x]", "tile[threadIdx.y][threadIdx.x ^ threadIdx.y]"),
            *("tile[threadIdx.x][threadIdx.y]", "tile[threadIdx.x][threadIdx.x ^ threadIdx.y]"),
        ),
        wrong("32 transactions .* shared memory", "[32][33]", "[33][32]"),
        wrong("takes 2 transactions", "[32][33]", "[32][34]"),
        wrong(
            "read it by columns", "tile[threadIdx.x][threadIdx.y]", "tile[threadIdx.y][threadIdx.x]"
        ),
        wrong("barrier", BARRIER, ""),
    ],
    [
        right("__shfl_down_sync", "__shfl_xor_sync"),
        right(
            "int distance = 16; distance > 0; distance /= 2",
            "int distance = 1; distance < 32; distance *= 2",
        ),
        right("__shfl_down_sync", "__shfl_up_sync", "lane == 0", "lane == 31"),
        wrong("Shuffle down, from later lanes", "__shfl_down_sync", "__shfl_up_sync"),
        wrong(r"not end.*\n +for \(int distance", "distance > 0", "distance >= 0"),
        wrong("0xfffffff names 28 lanes", "0xffffffff", "0xfffffff"),
        wrong("All 32 lanes", SHUFFLE, f"if (lane < distance) {SHUFFLE}"),
        wrong("Lane 0 of each warp", "lane == 0", "threadIdx.x == 0"),
        wrong(r"are\n1 0 1 0 .*down to a distance of 1", "distance > 0", "distance > 1"),
        wrong("only lane 0", "if (lane == 0) ", ""),
        wrong("in a float", "float value", "int value"),
        wrong("must stay", "float value =", "if (i >= n) return; float value ="),
        wrong("bring a 0", "i < n ? x[i] : 0", "x[i]"),
        wrong("with atomicAdd", "atomicAdd(sum, value)", "*sum += value"),
        wrong("takes 1024 atomic additions", SHUFFLE, ";", "if (lane == 0) ", ""),
    ],
]

ANSWERS = {
    "convolution": CONVOLUTION,
    "sampling": SAMPLING,
    "timing-pitfalls": TIMING,
    "memory-pitfalls": MEMORY,
    "training-step": TRAINING,
    "kernel-bugs": KERNEL_BUGS,
}
