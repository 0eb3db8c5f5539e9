"""Two ways to run the passes, and the numerical contract.

`trace` interprets the rewritten graph on the CPU, which is quick. `compile_and_run` goes through all of Inductor: with
real kernels on a GPU, emulated without one.
"""

import copy
import functools
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from torch._inductor.output_code import MockFXGraphCacheOutput
from torch.utils._pytree import tree_leaves, tree_map_only

import fused_norm
from fused_norm import compat
from fused_norm.program.ir import Program

HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
DEVICE = "cuda" if HAS_GPU else "cpu"
SIGNS = {"add": "+", "sub": "-", "mul": "*"}
ROOT = Path(__file__).parents[1]


def rand(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.randn(shape, device=device).to(dtype)


def some(cases, every=3):
    """For tests that take long: all cases on a machine with a GPU, and a part of them in CI."""
    return list(cases)[:: 1 if HAS_GPU else every]


def static_and_some_dynamic(cases, every=3):
    return [*((case, False) for case in cases), *((case, True) for case in some(cases, every))]


def row_inputs(*shape, **kwargs):
    """x, residual and weight."""
    return rand(*shape, **kwargs), rand(*shape, **kwargs), rand(shape[-1], **kwargs)


def centered(h):
    return h - h.mean(-1, keepdim=True)


def rms(h, weight, eps=1e-6):
    wide = h.to(torch.promote_types(h.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(h.dtype)


def add_rms(x, residual, weight):
    h = x + residual
    return rms(h, weight), h


def weight(width, depth, **kwargs):
    return rand(width, depth, **kwargs) * depth**-0.5


def mlp_block(a, w_out, residual, gamma, w_gate, w_up):
    y, h = add_rms(F.linear(a, w_out), residual, gamma)
    return F.silu(F.linear(y, w_gate)) * F.linear(y, w_up), h


def padded_block(a, w_out, residual, gamma, w_gate, w_up, kept=slice(-3)):
    """`mlp_block` as Inductor leaves it where it timed three more rows as faster."""

    def linear(x, w):
        return F.linear(F.pad(x, (0, 0, 0, 3)), w)[kept]

    y, h = add_rms(linear(a, w_out), residual, gamma)
    return F.silu(linear(y, w_gate)) * linear(y, w_up), h


def block_inputs(*leading, depth=64, width=128, hidden=192, **kwargs):
    first = rand(*leading, depth, **kwargs), weight(width, depth, **kwargs), rand(*leading, width, **kwargs)
    return *first, rand(width, **kwargs), weight(hidden, width, **kwargs), weight(hidden, width, **kwargs)


def decoder(family, dtype=torch.bfloat16, **overrides):
    """A small unedited transformers architecture whose norm weights are not all ones."""
    import transformers

    sizes = dict(hidden_size=128, intermediate_size=256, num_attention_heads=2, num_key_value_heads=2, head_dim=64)
    sizes |= dict(num_hidden_layers=2, vocab_size=100, pad_token_id=0, bos_token_id=1, eos_token_id=1, use_cache=False)
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(family, **sizes | overrides), dtype=dtype
    )
    with torch.no_grad():
        for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            vector += 0.2 * torch.randn_like(vector)
    return model.eval()


def save_a_tiny_model(folder):
    import tokenizers
    import transformers

    words = {f"w{index}": index for index in range(128)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w2"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="w1").save_pretrained(folder)
    # Tied, since `decoder` has no head to save.
    model = decoder("llama", num_hidden_layers=1, vocab_size=len(words), use_cache=True, tie_word_embeddings=True)
    model.save_pretrained(folder)


def tokens(*shape, device="cpu"):
    return torch.randint(2, 100, shape, device=device)


@dataclass
class Run:
    output: object = None
    sites: list = field(default_factory=list)
    graphs: list = field(default_factory=list)

    @property
    def site(self):
        (only,) = self.sites
        return only

    def count(self, *absorbed):
        return sum(site.fused and set(absorbed) <= site.absorbed for site in self.sites)


def interpreting_backend(graphs, **patches):
    """Inductor up to and with our pass; then the graph runs op by op."""

    def inner_compile(gm, example_inputs, **kwargs):
        with torch._inductor.config.patch(pattern_matcher=False):
            compat.run_post_grad_passes(gm, example_inputs, kwargs.get("is_inference", False))
        gm.recompile()
        graphs.append(gm.graph)
        return Interpreted(gm)

    @functools.wraps(fused_norm.fused_norm_backend)  # so that Dynamo traces as it does for ours
    def backend(gm, inputs):
        return compat.compile_fx(gm, inputs, inner_compile=inner_compile, config_patches=patches)

    patches |= {"fused_norm": True, "fx_graph_cache": False, "joint_graph_constant_folding": False}
    return backend


class Interpreted(MockFXGraphCacheOutput):
    def __call__(self, inputs):
        return self.gm(*inputs)


def trace(fn, *args, dynamic=False, inductor=None, **settings):
    torch._dynamo.reset()
    run = Run()
    with fused_norm.config.patch({"emulate": "sm_90"} | settings), fused_norm.record() as report:
        backend = interpreting_backend(run.graphs, **inductor or {})
        run.output = torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)(*args)
    run.sites = report.sites
    return run


def compile_and_run(fn, *args, force=False, **options):
    torch._dynamo.reset()
    with fused_norm.config.patch(emulate="sm_90", force=force), fused_norm.record() as report:
        output = torch.compile(fn, backend=fused_norm.fused_norm_backend, **options)(*args)
    return Run(output, report.sites)


def in_float64(thing):
    if isinstance(thing, torch.nn.Module):
        return copy.deepcopy(thing).double()
    return tree_map_only(torch.Tensor, lambda t: t.detach().double() if t.is_floating_point() else t, thing)


def error(value, truth):
    return ((value.double() - truth).norm() / truth.norm().clamp(min=1e-300)).item()


def assert_contract(ours, eager, truth):
    """Against float64, at most 1.25 times eager's error; the constant is a few fp32 roundings."""
    for mine, theirs, exact in zip(tree_leaves(ours), tree_leaves(eager), tree_leaves(truth), strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        assert error(mine, exact) <= 1.25 * error(theirs, exact) + 5e-7


def checked(fn, *args, runner=trace, **options):
    eager, truth = fn(*args), in_float64(fn)(*in_float64(args))
    run = runner(fn, *args, **options)
    assert_contract(run.output, eager, truth)
    return run


def kernels_run_by(fn):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fn()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def formula(program):
    """What it stores, from its operands a, b, c and its scalars s0, s1."""

    def show(number):
        op, arguments, parameter = program.steps[number]
        if op in ("load", "scalar"):
            return "abcdefgh"[parameter] if op == "load" else f"s{parameter}"
        name = "layer_norm" if op == "norm" and program.statistic(number).centerings else op
        shown = list(map(show, arguments))
        return f"({f' {SIGNS[op]} '.join(shown)})" if op in SIGNS else f"{name}({', '.join(shown)})"

    sinks = [*program.stores, *([(program.quantize.step, "quantized")] if program.quantize else [])]
    return "; ".join(f"{dtype} {show(step)}" for step, dtype in sinks)


def listing(graph):
    """One line a node, numbered afresh, since node names differ between torch versions."""
    names, lines = {}, []

    def show(arg):
        if isinstance(arg, list | tuple):
            return f"[{', '.join(map(show, arg))}]"
        return names[arg] if isinstance(arg, torch.fx.Node) else str(arg).removeprefix("torch.")

    def describe(value):
        return f"{show(value.dtype)}{list(value.shape)}" if isinstance(value, torch.Tensor) else "size"

    for node in graph.nodes:
        options = {key: formula(Program.from_text(arg)) if key == "text" else arg for key, arg in node.kwargs.items()}
        shown = (f"{key}={show(arg)}" for key, arg in options.items() if arg != [])
        arguments = ", ".join([*map(show, node.args), *shown])
        if node.op == "output":
            lines.append(f"return {arguments}")
        elif getattr(node.target, "__name__", "") == "getitem":
            names[node] = f"{show(node.args[0])}[{node.args[1]}]"
        else:
            names[node] = f"v{len(lines)}"
            op = getattr(getattr(node.target, "overloadpacket", None), "__name__", node.target)
            lines.append(
                f"{names[node]}: {describe(node.meta['val'])}"
                if node.op == "placeholder"
                else f"{names[node]} = {op}({arguments})"
            )
    return "\n".join(lines)


def examples_in(page, language="python"):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    return list(map(textwrap.dedent, blocks))


def start_python(code, cwd=None, **env):
    folders = ROOT, ROOT / "tests", ROOT / "tests/kernel", ROOT / "tests/passes"
    search_path = os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = os.environ | {"PYTHONPATH": search_path} | {name: str(value) for name, value in env.items()}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(command, env=env, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process):
    stdout, stderr = process.communicate(timeout=600)
    assert process.returncode == 0, stderr
    return stdout.strip(), stderr


def run_python(code, **kwargs):
    return finish(start_python(code, **kwargs))
