import fcntl

import pytest
import torch

collect_ignore = ["cases"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def gpu(request, tmp_path_factory):
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    torch.manual_seed(0)
    with open(tmp_path_factory.getbasetemp().parent / "gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if request.node.get_closest_marker("fills_the_card") else fcntl.LOCK_SH)
        yield "cuda"
        # A forked child may still have the file open.
        fcntl.flock(lock, fcntl.LOCK_UN)
