"""DeepSeek's sparse attention in nvidia-cudnn-frontend, recorded. Its arrays have no batch, and no axis of KV heads."""

import cubind as cb

_PACKAGE = "cudnn.deepseek_sparse_attention"

forward = cb.from_torch(f"{_PACKAGE}.sparse_attention_forward:sparse_attention_forward_wrapper")
"""Takes q, kv and indices."""
backward = cb.from_torch(f"{_PACKAGE}.sparse_attention_backward:sparse_attention_backward_wrapper")
"""Takes q, kv, out, d_out, lse, sinks and indices."""
