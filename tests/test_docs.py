"""The manual runs, its links lead somewhere, and its reference agrees with the code."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import nbgpu
from nbgpu import cli, kernels
from nbgpu.magics import GpuMagic, GpuMemMagic, GpuTimeMagic

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page], re.M | re.S)


def prose(text):
    return re.sub(r"```.*?```", "", text, flags=re.S)


def rows(page, heading):
    """Return the code spans in each cell of each table row under a heading."""
    section = PAGES[page].partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("|") and "`" in line]
    assert lines
    return [[re.findall("`(.*?)`", cell) for cell in line.split("|")[1:-1]] for line in lines]


def spellings(heading):
    return [span for row in rows("docs/magics.md", heading) for span in row[0]]


@pytest.mark.needs("distributed", "ziglang")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_the_examples_run(kernel, page):
    notebook = kernel(load=False)
    for example in examples(page):
        notebook.run(example)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https://)(.*?)\)", prose(PAGES[page])):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target.read_text(encoding="utf-8")), re.M)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, link


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\((docs/[\w-]+\.md)\)", PAGES["README.md"])) == set(PAGES) - {
        "README.md"
    }


@pytest.mark.parametrize("magic", [GpuMagic, GpuMemMagic, GpuTimeMagic])
def test_the_reference_has_each_option_and_subcommand(magic):
    parser = magic.parser
    listed = [
        each.split() for each in spellings(f"`{parser.prog}`") + spellings("Options of all three")
    ]
    options = {words[0]: words[1:] for words in listed if words[0].startswith("-")}
    assert set(options) == set(parser.options)
    for action in parser._actions:
        if action.option_strings and action.metavar:
            assert options[action.option_strings[0]][0].strip("[]") == action.metavar
    after_name = {words[1] for words in listed if words[0] == parser.prog and words[1:]}
    assert {word for word in after_name if re.fullmatch("[a-z]+", word)} == set(parser.subcommands)


def test_the_reference_has_each_command():
    parser = cli.make_parser()
    listed = [re.sub(r"[][]", "", each).split()[1:] for each in spellings("`nbgpu`")]
    commands = [words for words in listed if words and words[0].isalpha()]
    assert "{" + ",".join(words[0] for words in commands) + "}" in parser.format_usage()
    assert all(parser.parse_args(words).run for words in commands)


def test_the_api_page_has_each_signature():
    def signature(function):
        full = inspect.signature(function)
        bare = [each.replace(annotation=each.empty) for each in full.parameters.values()]
        return function.__name__ + str(inspect.Signature(bare)).replace("'", '"')

    functions = filter(inspect.isfunction, (getattr(nbgpu, name) for name in nbgpu.__all__))
    assert {row[0][0] for row in rows("docs/api.md", "Functions")} == set(map(signature, functions))


def test_the_api_page_has_each_class_and_only_real_attributes():
    listed = []
    for names, attributes, *_ in rows("docs/api.md", "Results"):
        listed += names
        result = getattr(nbgpu, listed[-1])
        assert set(attributes) <= {*dir(result), *(f.name for f in dataclasses.fields(result))}
    for (name,), bases, _ in rows("docs/api.md", "Errors"):
        listed.append(name)
        assert bases == [base.__name__ for base in getattr(nbgpu, name).__bases__]
    assert set(listed) == {name for name in nbgpu.__all__ if name[0].isupper()}


def test_the_pages_on_kernels_have_each_name():
    text = " ".join(PAGES[f"docs/{page}.md"] for page in ("kernels", "convolution", "sampling"))
    assert set(kernels.__all__) <= set(re.findall(r"\w+", text))
