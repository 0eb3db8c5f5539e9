"""The manual's examples run as they are printed, its links lead somewhere, and it names all that is public."""

import dataclasses
import re
import shlex

import pytest
import torch
import transformers
from decoders import language_model
from helpers import ROOT, examples_in, interpreting_backend, rand, tokens

import fused_norm
from fused_norm.cli.parser import parse

PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
RUN_BY_OTHER_TESTS = "README.md", "docs/contributing/extending.md", "docs/guides/other-libraries.md"
EXAMPLES = {
    f"{page} {number}": example
    for page in PAGES
    for number, example in enumerate(examples_in(page))
    if page not in RUN_BY_OTHER_TESTS and "LLM(" not in example  # which starts an engine of vLLM's
}


@pytest.fixture
def names(monkeypatch, tmp_path):
    """What the examples take as given."""

    def short_of_the_long_cpp_build(program, package_path, inductor_configs):
        backend = interpreting_backend([], **inductor_configs)
        torch.compile(program.module(), backend=backend)(*program.example_inputs[0])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", short_of_the_long_cpp_build)
    monkeypatch.setattr(transformers.CompileConfig, "_compile_all_devices", True)
    model, ids, x = language_model("llama", device="cpu", num_hidden_layers=1), tokens(2, 8), rand(4, 64)
    given = dict(torch=torch, transformers=transformers, fused_norm=fused_norm, model=model, config=model.config)
    given |= dict(tokens=ids, prompt=ids, x=x, input=x, residual=rand(4, 64), weight=rand(64), gamma=rand(64))
    with fused_norm.config.patch(emulate="sm_90", force=True):
        yield given
    fused_norm.config.plain_norm = True


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_and_what_it_compiles_fuses(name, names, capsys):
    example = EXAMPLES[name]
    names["model"].config.use_cache, names["weight"].requires_grad = "generate" in example, True
    with torch.set_grad_enabled("backward" in example), fused_norm.record() as report:
        exec(example, names)
    has_fused = any(site.fused for site in report.sites) or "3 of 3 norms" in capsys.readouterr().out
    assert has_fused == ("model" in example)


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_parse(page):
    lines = [shlex.split(line) for block in examples_in(page, "sh") for line in block.splitlines()]
    for words in (each[each.index("fused-norm") + 1 :] for each in lines if "fused-norm" in each):
        assert parse(words).model == words[1]


def quoted_in(*pages):
    """The words of their inline code."""
    texts = (re.sub(r"```.*?```", "", (ROOT / page).read_text(encoding="utf-8"), flags=re.DOTALL) for page in pages)
    return {word for text in texts for code in re.findall(r"`([^`]+)`", text) for word in re.findall(r"[\w-]+", code)}


def test_every_public_name_and_setting_is_documented():
    fields = [field.name for field in dataclasses.fields(fused_norm.Site)]
    pages = "docs/reference/api.md", "docs/guides/without-a-compiler.md"
    assert not {*fused_norm.__all__, *fused_norm.config.current(), *fields} - quoted_in(*pages)


@pytest.mark.parametrize("command", ["explain", "bench", "tune", "precompile"])
def test_every_flag_is_documented(command):
    flags = {f"--{name.replace('_', '-')}" for name in vars(parse([command, "MODEL"])).keys() - {"command", "model"}}
    assert not flags - quoted_in("docs/reference/command-line.md")


def anchors_of(path):
    prose = re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    path = ROOT / page
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", path.read_text(encoding="utf-8")):
        target = path.parent / name if name else path
        assert target.is_file() and (not anchor or anchor in anchors_of(target)), f"{name}#{anchor}"
