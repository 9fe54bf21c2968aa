"""One configuration for each of fla's kernels.

fla would compile and time 92 of them on a new machine, which takes about 100 s, and two workers could then differ.
"""

import sys
from typing import Any

# By module and kernel. Of fla's own configurations, the one that agrees most is taken.
CONFIGS = {
    ("modules.norm.l2norm", "l2norm_fwd_kernel"): {"BT": 32, "num_warps": 4},
    ("ops.utils.cumsum", "chunk_local_cumsum_scalar_kernel"): {"num_warps": 2},
    ("ops.gated_delta_rule.chunk_fwd_intra", "chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk"): {"BK": 64},
    ("ops.gated_delta_rule.chunk_fwd_intra", "chunk_gated_delta_rule_fwd_kernel_inter_solve"): {
        "BK": 64,
        "BV": 64,
        "num_warps": 4,
        "num_stages": 2,
    },
    ("ops.common.chunk_delta_h", "chunk_gated_delta_rule_fwd_kernel_h_blockdim64"): {
        "BV": 32,
        "num_warps": 4,
        "num_stages": 2,
    },
    ("ops.common.chunk_o", "chunk_fwd_kernel_o"): {"BK": 64, "BV": 64, "num_warps": 4},
}


def pin_configs() -> None:
    """For the kernels that have been imported."""
    for (module, name), wanted in CONFIGS.items():
        kernel: Any = getattr(sys.modules.get(f"fla.{module}"), name, None)
        while kernel is not None and not hasattr(kernel, "configs"):  # under its heuristics
            kernel = getattr(kernel, "fn", None)
        if kernel is not None:
            kernel.configs = [max(kernel.configs, key=lambda one: len(one.all_kwargs().items() & wanted.items()))]
