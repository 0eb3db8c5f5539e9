"""`fused-norm bench`."""

import pytest
import torch
from cli_cases import workload
from helpers import interpreting_backend

import fused_norm
from fused_norm.cli import bench, timing
from fused_norm.cli.errors import CommandError


class TestBench:
    @pytest.fixture
    def replays(self, monkeypatch):
        """Stands in for CUDA: a graph is its function, and the first one captured takes twice as long."""
        captured, replayed, compile = [], [], torch.compile

        def capture(fn, input_sets, calls):
            captured.append(fn)
            return (fn, calls), None

        def replay(graph):
            replayed.append(captured.index(graph[0]))
            return graph[1] * (2 - replayed[-1])

        def quick_compile(model, dynamic, options):
            return compile(
                model, dynamic=dynamic, backend=interpreting_backend([]) if options["fused_norm"] else "eager"
            )

        monkeypatch.setattr(torch, "compile", quick_compile)
        monkeypatch.setattr(timing, "_capture", capture)
        monkeypatch.setattr(timing, "_replay_milliseconds", replay)
        monkeypatch.setattr(timing, "peak_bytes", lambda fn: len(fn()) << 20)
        with fused_norm.config.patch(emulate="sm_90"):
            yield replayed

    @pytest.mark.parametrize(("training", "results"), [(False, 1), (True, 6)])
    def test_the_two_take_turns(self, model, block, replays, training, results):
        comparison = bench.compare(workload(model(), training=training), "cpu")
        assert {tuple(replays[at : at + 2]) for at in range(0, len(replays), 2)} == {(0, 1), (1, 0)}
        assert 0 < comparison.difference < 0.02
        lines = [" ".join(line.split()) for line in str(comparison).splitlines()]
        assert lines[0] == "fused-norm: 1 of 1 norms fused"
        assert lines[-3:-1] == [f"stock Inductor 2.000 ms {results} MiB", f"fused-norm 1.000 ms {results} MiB"]
        assert lines[-1].startswith("speed-up 2.000x")

    def test_both_decode_from_the_same_cache(self, model, replays):
        comparison = bench.compare(workload(model(), "--cache=20", "--batch=2"), "cpu")
        assert comparison.difference < 0.02 and "1 of 1 attentions fused" in str(comparison)

    def test_weights_are_seeded(self, model):
        first, second = (workload(model()).build("cpu")[0].lm_head.weight for _ in range(2))
        assert first.std() > 0 and torch.equal(first, second)

    def test_out_of_memory(self, model, monkeypatch):
        def too_large(*args):
            raise torch.OutOfMemoryError

        monkeypatch.setattr("fused_norm.cli.workload.build_model", too_large)
        with pytest.raises(CommandError, match="lower --batch"):
            bench.compare(workload(model()), "cpu")
