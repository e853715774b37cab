"""BMTrain's real extension, loaded over an NCCL that does nothing. Of its kernels, Adam for offload runs on a CPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

NCCL = "AllGather AllReduce Broadcast CommCount CommDestroy CommInitRank CommUserRank GetErrorString GetUniqueId"
NCCL += " GroupEnd GroupStart Recv Reduce ReduceScatter Send"


def check_kernels():
    from trainer_backends.bmtrain import kernels, library
    from trainer_backends.bmtrain.kernel_trials import fault_of

    assert library.extension_fault is None, library.extension_fault
    key, cpu = (library.bmt.optim._function, "adam_cpu"), torch.device("cpu")
    shipped, used, ours = (table[key] for table in (kernels._SHIPPED, kernels._NATIVE, kernels._PORTABLE))
    assert fault_of("adam_cpu", used, ours, cpu) is None
    assert fault_of("adam_cpu", shipped, ours, cpu) == "does not round its weights to the nearest torch.bfloat16"
    for kernel in (used, ours):
        for half, scale in ((torch.float16, 128.0), (torch.bfloat16, 1.0)):
            torch.manual_seed(0)
            plain = torch.randn(100_003, requires_grad=True)
            optimizer = torch.optim.AdamW([plain], 1e-2, (0.9, 0.95), weight_decay=0.1)
            master, weight, moments = plain.detach().clone(), plain.detach().to(half), torch.zeros(2, len(plain))
            for step in range(1, 6):
                gradient = (torch.randn_like(master) * scale).to(half)
                kernel(master, weight, None, gradient, *moments, 0.9, 0.95, 1e-8, 1e-2, scale, 0.1, step)
                plain.grad = gradient.float() / scale
                optimizer.step()
            expected = [plain.detach(), *(optimizer.state[plain][kind] for kind in ("exp_avg", "exp_avg_sq"))]
            torch.testing.assert_close([master, *moments], expected, rtol=1e-5, atol=1e-6)
            assert weight.equal(master.to(half))


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="BMTrain's extension is built for Python 3.11")
@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_native_adam_equals_torchs_in_each_precision(tmp_path):
    source = "".join(f"int nccl{name}(void) {{ return 1; }}\n" for name in NCCL.split())
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libnccl.so.2"]
    subprocess.run(build, input=source, text=True, check=True)
    has_own = torch.version.cuda is not None  # a CUDA build of torch brings the real one
    variables = os.environ | ({} if has_own else {"LD_LIBRARY_PATH": str(tmp_path)})
    code = "from tests.backends.test_bmtrain_extension import check_kernels; check_kernels()"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=variables, check=True)
