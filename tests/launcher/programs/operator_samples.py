"""Print digests of PyTorch's own operator samples, as JSON. Arguments: SHARD SHARDS [DEVICE]."""

import hashlib
import itertools
import json
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

SAMPLES = 6


def digest_of(op, device):
    supported = op.supported_dtypes(device)
    dtype = torch.float32 if torch.float32 in supported else min(supported, key=str)
    torch.manual_seed(0)
    digest, count = hashlib.sha256(), 0
    for sample in itertools.islice(op.sample_inputs(device, dtype), SAMPLES):
        count += 1
        for result in tree_leaves(op(sample.input, *sample.args, **sample.kwargs)):
            if isinstance(result, torch.Tensor):
                dense = result.detach().to_dense().cpu().resolve_conj().resolve_neg()
                flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.flatten())
                result = (dense.shape, flat.view(torch.uint8).numpy().tobytes())
            digest.update(repr(result).encode())
    return digest.hexdigest() if count else "error: no samples"


def main(shard, shards, device="cuda"):
    warnings.simplefilter("ignore")
    torch.use_deterministic_algorithms(True, warn_only=True)  # it also fills new memory
    digests = {}
    for op in op_db[int(shard) :: int(shards)]:
        try:
            digests[op.full_name] = digest_of(op, device)
        except Exception as error:
            digests[op.full_name] = f"error: {type(error).__name__}"
    print(json.dumps(digests))


main(*sys.argv[1:])
