"""The line itself: help, completion, mistakes, defaults, and leaving nothing behind."""

import pytest

MISTAKES = {
    "%gpumem var": "Did you mean `vars`?",
    "%gpumem once": "Did you mean `--once`?",
    "%gpumem --onse": "Did you mean `--once`?",
    "%gpumem track": "`%gpumem track on` or `%gpumem track off`",
    "%gpumem track maybe": "`%gpumem track on` or `%gpumem track off`",
    "%gpumem free x": "takes no 'x'",
    "%gpumem vars nobody": "no variable called 'nobody'",
    "%gpumem --lines": "on its first line",
    "%gpumem vars --cluster c": "--cluster goes with",
    "%gpumem --once --cluster nobody": "no variable called 'nobody'",
    "%gpumem free --budget 1s": "--budget goes with",
    "%gpumem vars --budget soon": "Cannot read 'soon'",
    "%gpumem -o": "gives no result",
    "%gpumem plot": "no timeline yet",
    "%gpumem --fit n": "on its first line",
    "%%gpumem --steps 3\nran = True": "--steps goes with --lines",
    "%%gpumem --lines --steps x\nran = True": "Cannot read 'x' as steps",
    "%%gpumem --within 1GB\nran = True": "--within goes with --fit",
    "%%gpumem --fit n --within much\nran = n": "Cannot read 'much'",
    "%%gpumem --fit n --lines\nran = n": "do not go together",
    "%%gpumem --fit a.b\nran = True": "the name of a variable",
    "%%gpumem --fit n\nran = True": "no variable called 'n'",
    "%%gpumem --fit n\nn = ran = 1": "sets `n` itself",
    "%%gpumem --fit In\nran = True": "`In` is a list",
    "%%gpumem --fit n\nran = n": "No array",
    "%%gpumem vars\nran = True": "takes only -o",
}
HOOKS = "{k: len(v) for k, v in get_ipython().events.callbacks.items()}"
THREADS = "sorted(t.name for t in __import__('threading').enumerate() if 'nbgpu' in t.name)"


def test_a_mistake_fails_the_cell_with_one_line(kernel):
    notebook = kernel()
    for cell, advice in MISTAKES.items():
        message = notebook.fail(cell).traceback
        assert advice in message and "\n" not in message, cell
    assert not notebook.value("'ran' in globals()")


def test_help_and_completion(kernel):
    notebook = kernel()
    for name in ("%gpumem", "%%gpumem"):
        text = notebook.value(f"get_ipython().object_inspect({name!r})['docstring']")
        assert all(part in text for part in ("examples:", "track on|off", "--once", "%%gpumem -v"))
    assert notebook.complete("%gpumem va") == ["vars"]
    assert notebook.complete("%gpumem --on") == ["--once"]
    assert set(notebook.complete("%gpumem track o")) >= {"on", "off"}
    notebook.run("trainer = 1")
    assert "trainer" in notebook.complete("%gpumem vars trai")


def test_quiet_opens_no_panel_and_stop_claims_nothing(kernel):
    notebook = kernel()
    assert not notebook.run("%gpumem -q").displays and notebook.value(THREADS) == []
    assert notebook.run("%gpumem stop").text.strip() == "The panel is not running."


def test_a_default_of_once_leaves_the_commands_alone(kernel):
    notebook = kernel()
    notebook.run("%config GpuMemMagic.defaults = '--once'")
    assert notebook.run("%gpumem").text.startswith("CPU (Host RAM")
    assert "No variable was seen" in notebook.run("%gpumem vars").text
    assert notebook.value(THREADS) == []


def test_a_terminal_gets_text_and_no_thread(terminal):
    text = terminal("%gpumem", f"import sys; print({THREADS}, 'ipywidgets' in sys.modules)")
    assert "CPU (Host RAM" in text and "[] False" in text


def test_cells_that_fail_for_other_reasons_import_nothing(kernel):
    notebook = kernel()
    notebook.run("import sys")
    assert not notebook.fail("raise RuntimeError('out of luck')").displays
    assert not notebook.value("'nbgpu.memory' in sys.modules")


@pytest.mark.parametrize("magic", ["%reload_ext nbgpu", "%unload_ext nbgpu\n%load_ext nbgpu"])
def test_unloading_leaves_no_hook_and_no_thread(kernel, magic):
    notebook = kernel()
    hooks = notebook.value(HOOKS)
    notebook.run("%gpumem\n%gpumem track on")
    assert notebook.value(HOOKS) != hooks and "nbgpu-panel" in notebook.value(THREADS)
    assert not notebook.run(magic).stderr
    assert (notebook.value(HOOKS), notebook.value(THREADS)) == (hooks, [])
