"""Training runs with one planted cause each, and what a right answer names. `runs` has them."""

STYLES = ("loop", "trainer", "lightning")
# Each plant's finding, the source at which it lies, and the findings that rightly come with it.
CAUSES = {
    "none": (None, "", ()),
    "data": ("data", "in __getitem__(), `time.sleep(0.16)`", ()),
    "workers": ("workers", "", ("uploads",)),
    "checkpoint": ("checkpoint", "in __reduce__(), `time.sleep(0.5)`", ()),
    "forward": ("host", "in forward(), `time.sleep(0.16)`", ()),
    "library": ("host", "installed.py:4 in upload_metrics(), `time.sleep(0.16)`", ()),
    "reads": ("reads", "in after_step(), `self.head.bias.sum().item()`", ("host",)),
    "empty-cache": ("empty-cache", "in after_step(), `torch.cuda.empty_cache()`", ("host",)),
    "uploads": ("uploads", "in forward(), `self.table.to(x.device)`", ()),
    "small-kernels": ("small-kernels", "", ()),
    "compile": ("compile", "in forward(), `x = torch.compile(", ("small-kernels", "host")),
    "turns": ("turns", "", ()),
    "float32": ("float32", "", ()),
}
# A module for a folder called site-packages.
INSTALLED = "import time\n\ndef upload_metrics():\n    time.sleep(0.16)\n"
