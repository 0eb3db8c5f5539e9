"""The loops that users run: transformers' `generate`, and the fine-tuning example under torchrun."""

import subprocess
import sys
import time

import pytest
import torch
from decoders import language_model
from helpers import DEVICE, ROOT, decoder, error, save_a_tiny_model, tokens

import fused_norm
from fused_norm.generation import replay


def test_generate_with_a_static_cache_does_not_recompile():
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(decoder("llama").config, dtype=torch.bfloat16)
    model, compiling = model.to(DEVICE).eval(), transformers.CompileConfig(backend="fused_norm")

    def generate(prompt, **options):
        lengths = dict(min_new_tokens=6, max_new_tokens=6)
        options |= dict(cache_implementation="static", use_cache=True, output_logits=True, return_dict_in_generate=True)
        return model.generate(prompt, do_sample=False, **lengths, **options)

    with fused_norm.record() as report:
        generate(tokens(1, 5, device=DEVICE), compile_config=compiling)
    with torch.compiler.set_stance("fail_on_recompile"):
        ours = generate(tokens(1, 5, device=DEVICE), compile_config=compiling)
    assert sum("gemm" in site.absorbed for site in report.sites) >= 3
    assert error(torch.cat(ours.logits), model(ours.sequences).logits[0, 4:-1].double()) < 0.02  # a few bf16 roundings


def test_the_fine_tuning_example_starts_under_torchrun(tmp_path):
    save_a_tiny_model(tmp_path)
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "1", "--master-addr", "127.0.0.1"
    flags = "--model", tmp_path, "--steps", "4", "--batch", "2", "--length", "16", "--plot", tmp_path / "losses.svg"
    done = subprocess.run(
        [*torchrun, ROOT / "examples/finetune.py", *flags], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    (row,) = (line.split() for line in done.stdout.splitlines() if line.startswith("fused_norm "))
    first_loss, last_loss, distance, _ = map(float, row[1:])
    assert last_loss < first_loss and distance < 0.02 and "backward" in done.stdout
    assert (tmp_path / "losses.svg").read_text().count("<polyline") == 3


def test_a_repeated_call_of_our_loop_captures_only_its_picker(monkeypatch):
    model, ids, captures = language_model("llama"), tokens(2, 5, device=DEVICE), []
    monkeypatch.setattr(replay, "_captured", lambda work, capture=replay._captured: captures.append(1) or capture(work))
    counts = []
    for _ in range(5):
        captures.clear()
        model.generate(ids, max_new_tokens=6, custom_generate=fused_norm.generate, backend="eager")
        counts.append(len(captures))
    assert (counts[0], counts[-1]) == (2, 1)


@pytest.mark.parametrize(
    "wait", [torch.Tensor.cpu, lambda _: torch.cuda.current_stream().synchronize()], ids=["refused", "invalidating"]
)
def test_a_step_that_cannot_be_captured_runs_without_a_graph(caplog, wait):
    def waiting_for_the_gpu(gm, inputs):
        return lambda *args: (wait(next(each for each in args if torch.is_tensor(each))), gm(*args))[1]

    model, results = language_model("llama", torch.float32), []
    for loop in ({"custom_generate": fused_norm.generate, "backend": waiting_for_the_gpu}, {}):
        torch.manual_seed(1)
        results.append(model.generate(tokens(2, 5, device=DEVICE), max_new_tokens=8, do_sample=True, **loop))
    assert torch.equal(*results) and "without a CUDA graph" in caplog.text


def test_a_capture_leaves_the_random_numbers_of_a_running_replay_alone():
    drawn = torch.empty(1000, device=DEVICE)
    torch.manual_seed(1)
    expected = [drawn.exponential_().clone() for _ in range(2)][-1]
    late_draw, _ = replay._captured(lambda: (torch.cuda._sleep(10**9), drawn.exponential_()))  # cycles
    torch.manual_seed(1)
    drawn.exponential_()
    torch.cuda.synchronize()
    late_draw.replay()
    time.sleep(0.05)
    replay._captured(drawn.zero_)
    assert torch.equal(drawn, expected)
