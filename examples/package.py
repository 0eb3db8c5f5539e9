"""Compiles a language model ahead of time into one file, which runs with PyTorch alone. It needs an NVIDIA GPU.

usage: python examples/package.py [CHECKPOINT] [PACKAGE]
"""

import subprocess
import sys

import torch
import transformers

import fused_norm

_LONGEST = 64  # tokens. Each range of lengths has kernels of its own
RUN_WITHOUT_US = """
import sys, torch, torch._inductor.codecache
logits = torch._inductor.aoti_load_package(sys.argv[1])(torch.tensor([list(map(int, sys.argv[2:]))], device="cuda"))
print(logits.argmax().item())
"""


class NextToken(torch.nn.Module):
    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, use_cache=False, logits_to_keep=1).logits


@torch.no_grad()
def main(checkpoint: str = "HuggingFaceTB/SmolLM2-135M-Instruct", package: str = "model.pt2") -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16).cuda()
    example, lengths = torch.zeros(1, 12, dtype=torch.long, device="cuda"), torch.export.Dim.DYNAMIC(max=_LONGEST)
    program = torch.export.export(NextToken(model), (example,), dynamic_shapes=[{1: lengths}])
    with fused_norm.record() as report:
        torch._inductor.aoti_compile_and_package(program, package_path=package, inductor_configs={"fused_norm": True})
    print(report)

    ids = tokenizer(prompt := "The capital of France is").input_ids
    token = subprocess.check_output([sys.executable, "-c", RUN_WITHOUT_US, package, *map(str, ids)], text=True)
    print(prompt + tokenizer.decode(int(token)))


if __name__ == "__main__":
    main(*sys.argv[1:])
