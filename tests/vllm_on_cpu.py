"""Runs a model under vLLM's own compiler with no engine, and prints the report and the errors as JSON."""

import json
from pathlib import Path

import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

import fused_norm


class CompilesAsOnCuda(CpuPlatform):
    check_and_update_config = classmethod(lambda *_: None)
    is_cpu = classmethod(lambda _: False)
    opaque_attention_op = classmethod(lambda _: True)


def load(folder, compilation):
    """What a worker does. The wheel's own ops and its attention need CUDA."""
    vllm.platforms._current_platform = CompilesAsOnCuda()
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.engine.arg_utils import EngineArgs
    from vllm.ir import set_default_torch_wrap
    from vllm.model_executor.model_loader import get_model
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

    def attend(self, layer, query, key, value, *_, output, **__):
        output.copy_(query * key + value)

    CPUAttentionBackendImpl.forward = attend
    FixFunctionalizationPass.__call__ = lambda *_: None
    torch.accelerator.empty_cache = lambda: None
    compilation |= dict(cudagraph_mode="NONE", compile_sizes=[])
    arguments = dict(skip_tokenizer_init=True, max_num_batched_tokens=8192, compilation_config=compilation)
    config = EngineArgs(model=folder, **arguments).create_engine_config()
    config.kernel_config.ir_op_priority.set_default()
    set_default_torch_wrap(config.compilation_config.ir_enable_torch_wrap)
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, Path(folder, "group").as_uri(), 0, "gloo")
        initialize_model_parallel(1, 1)
        return get_model(vllm_config=config), config


@torch.no_grad()
def run(folder, compilation):
    fused_norm.config.emulate, fused_norm.config.force = "sm_90", True
    model, config = load(folder, compilation)
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context

    errors = []
    with fused_norm.record() as report, set_current_vllm_config(config):
        for count in 300, 1, 32:  # vLLM drops all guards, so the first graph serves them all
            ids, positions = torch.randint(config.model_config.get_vocab_size(), (count,)), torch.arange(count)
            with set_forward_context(None, config, num_tokens=count):
                compiled = model(ids, positions).float()
            with set_forward_context(None, config, num_tokens=count, skip_compiled=True):
                eager = model(ids, positions).float()
            errors.append(((compiled - eager).norm() / eager.norm()).item())
    print(json.dumps({"absorbed": {site.module: sorted(site.absorbed) for site in report.sites}, "errors": errors}))
