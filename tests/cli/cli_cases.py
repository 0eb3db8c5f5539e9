"""What the tests of the `fused-norm` command share."""

from fused_norm.cli.parser import parse
from fused_norm.cli.workload import Workload

LLAMA = dict(model_type="llama", architectures=["LlamaForCausalLM"], num_hidden_layers=1, vocab_size=128)
LLAMA |= dict(hidden_size=128, intermediate_size=256, num_attention_heads=2, max_position_embeddings=600)


def workload(folder, *flags, training=False):
    flags = flags or ["--batch=2", "--tokens=8", *["--training"] * training]
    return Workload.from_arguments(parse(["bench", str(folder), *flags]))


def assert_one_line(result, text):
    assert result.status and result.err.startswith("fused-norm: ") and result.err.count("\n") == 1
    assert text in result.err
