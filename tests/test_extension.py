import pytest

import nbgpu

HEAVY = {"matplotlib", "ipywidgets", "numpy", "pynvml", "cupy", "torch", "jax", "distributed"}
FOOTPRINT = """
import sys, threading
def footprint():
    shell = get_ipython()
    completers = shell.strdispatchers["complete_command"].strs
    return (
        {event: len(hooks) for event, hooks in shell.events.callbacks.items()},
        sorted(thread.name for thread in threading.enumerate() if "nbgpu" in thread.name),
        [sorted(n for n in kind if "gpu" in n) for kind in shell.magics_manager.magics.values()],
        {key: len(hooks.chain) for key, hooks in completers.items()},
        [type(each).__name__ for each in shell.configurables if "Gpu" in type(each).__name__],
    )
"""


def test_loading_is_light(kernel, machine):
    server = machine("server8")
    k = kernel(server, load=False)
    k.run("import sys, threading\nmodules, threads = set(sys.modules), threading.active_count()")
    assert k.run("%load_ext nbgpu").text == ""
    k.run("pass")
    assert not HEAVY & set(k.value("list(set(sys.modules) - modules)"))
    assert k.value("threading.active_count() - threads") == 0
    assert server.pids() == []


def test_reloading_and_unloading_leave_nothing_behind(kernel, machine):
    k = kernel(machine("single"), load=False)
    k.run(f"import ipywidgets, matplotlib.figure\n{FOOTPRINT}")
    bare = k.value("footprint()")
    k.run("%load_ext nbgpu")
    loaded = k.value("footprint()")
    k.run("%load_ext nbgpu\nimport nbgpu\nnbgpu.load_ipython_extension(get_ipython())")
    assert k.value("footprint()") == loaded != bare
    for leave, expected in (("%reload_ext nbgpu", loaded), ("%unload_ext nbgpu", bare)):
        k.run("%gpu auto\n%gpumem\n%gpumem track on\n%gputime pass")
        assert k.value("footprint()")[1]
        k.run(leave)
        assert k.value("footprint()") == expected


def test_help_has_options_and_examples(terminal):
    for magic, option in (("%gpu", "--min-free"), ("%gpumem", "--once"), ("%%gputime", "--lines")):
        shown = terminal(f"{magic}?")
        assert option in shown and magic in shown.partition("examples:")[2]


def test_subcommands_and_options_complete(kernel):
    k = kernel()
    for line, word in {
        "%gpu a": "auto",
        "%gpu auto --min": "--min-free",
        "%gpumem v": "vars",
        "%gpumem --o": "--once",
        "%%gputime --li": "--lines",
        "%gputime --comp": "--compare",
    }.items():
        assert word in k.complete(line), line


def test_a_misspelling_gets_one_line(kernel):
    k = kernel()
    for cell, nearest in {
        "%gpu relaese": "release",
        "%gpumem varz": "vars",
        "%gpumem --onse": "--once",
        "%%gputime --line\npass": "--lines",
    }.items():
        message = k.fail(cell).traceback
        assert f"`{nearest}`" in message and "\n" not in message


def test_the_public_names_exist():
    assert set(nbgpu.__all__) <= set(dir(nbgpu))
    assert all(callable(getattr(nbgpu, name)) for name in nbgpu.__all__)
    with pytest.raises(AttributeError):
        nbgpu.nothing  # noqa: B018
