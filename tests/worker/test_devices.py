"""GPUs, where there are any; and what can be checked about devices without one."""

import copy

import pytest
import torch
from torch import nn

import add_package as ap
from add_package.bench.models import resnet18
from add_package.tiling import precision
from op_cases import OPS, between_convolutions
from support import SPLITS, check, conv, randn, small_cnn

GPU = "cuda" if torch.cuda.is_available() else "mps"
needs_cuda = pytest.mark.skipif(GPU != "cuda", reason="no CUDA")


def test_a_model_on_the_meta_device_stays_there(cluster):
    fast = ap.distribute(small_cnn().to("meta"), cluster, split="batch")
    assert fast(randn(2, 3, 8, 8).to("meta")).is_meta


def test_precision_flags_are_restored_from_what_the_master_reads():
    before = precision.read()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False, deterministic=True):
        masters = precision.read()
    assert masters != before
    precision.apply(masters)
    assert torch.backends.cudnn.conv.fp32_precision != "tf32"
    assert torch.backends.cudnn.deterministic
    precision.apply(before)
    assert precision.read() == before


def test_workers_follow_the_masters_flags(cluster):
    """Without oneDNN another kernel sums in another order, so the last bits tell."""
    model, x = conv(64, 8).float(), torch.randn(2, 64, 24, 24)
    fast = ap.distribute(model, cluster, split="batch", tile=2)
    usual = fast(x)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        other = fast(x)
    assert torch.equal(fast(x), usual)
    assert not torch.equal(other, usual) or not torch.backends.mkldnn.is_available()


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.fixture(scope="class")
    def cluster(self):
        torch.ones(1, device=GPU)  # A fork would now break CUDA.
        with ap.local(2) as cluster:
            assert {worker.device.split(":")[0] for worker in cluster.workers()} == {GPU}
            yield cluster

    @pytest.mark.parametrize("name", OPS)
    def test_each_op_is_exact(self, cluster, name):
        check(between_convolutions(OPS[name]), cluster, randn(3, 3, 13, 10), split="space", tile=5)

    @needs_cuda
    @pytest.mark.parametrize("split", SPLITS)
    def test_a_model_on_the_gpu_trains_there(self, cluster, split):
        check(resnet18(width=8).double().cuda(), cluster, randn(6, 3, 64, 64).cuda(), split=split)

    def test_float32_follows_the_masters_tf32_flag(self, cluster):
        model, x = conv(256, 256).float(), torch.randn(4, 256, 32, 32)
        expected = copy.deepcopy(model).double()(x.double())
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.no_grad():
            error = (ap.distribute(model, cluster, split="batch")(x) - expected).abs().max()
        assert error < 5e-5

    @needs_cuda
    def test_autocast_on_the_gpu(self, cluster):
        model, x = small_cnn(norm=True).float().cuda(), torch.randn(4, 3, 16, 16).cuda()
        with torch.autocast("cuda"):
            check(model, cluster, x, split="batch", tolerance={"rtol": 0.05, "atol": 0.1})

    def test_dropout_masks_agree_with_cpu_workers(self, cluster, shared_cluster):
        masks = []
        for workers in (cluster, shared_cluster):
            torch.manual_seed(0)
            masks.append(
                ap.distribute(nn.Dropout(), workers, split="batch")(torch.ones(4, 3, 9, 9))
            )
        assert torch.equal(*masks)
