"""Tiles that exchange their borders: what travels, what is computed twice, and what is kept."""

import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import add_package as ap
from add_package.bench.models import UNet, upscaler
from add_package.execution.exchange.band_passes import BandPasses
from add_package.planning import search
from add_package.tiling import cost
from add_package.tiling.regions import volume
from exchange_fixtures import deep_net, exchanging
from forward_cases import calls_of
from in_process_cluster import InProcessCluster
from model_zoo import ZOO
from support import EXACT, Net, check, conv, randn, randomize


def test_a_deep_upscaler_sends_the_master_only_its_input_and_output(cluster, pinned):
    model, x = upscaler(blocks=23, features=4, growth=2).double(), randn(1, 3, 96, 96)
    fast = ap.distribute(model, cluster, split="space", tile=48)
    with torch.no_grad():
        fast(x)
        torch.testing.assert_close(out := fast(x), model(x), **EXACT)
    run = fast.last_run
    assert run.remote_fraction == 1
    assert run.bytes_sent < 1.2 * x.nbytes
    assert run.bytes_received < 1.05 * out.nbytes
    assert run.bytes_between_workers > 0


@pytest.mark.parametrize("norm", [False, True])
def test_default_settings_exchange_borders_in_a_deep_network(cluster, pin_plan, norm):
    pin_plan(force="spread", workers=[1e8, 1e8])
    run = check(deep_net(12, 16, norm), cluster, randn(1, 3, 64, 56))
    assert run.bytes_between_workers > 0
    assert len(run.jobs_by_worker) == 2


def test_a_shallow_network_exchanges_nothing(cluster, pinned):
    run = check(nn.Sequential(conv(), conv()), cluster, randn(1, 3, 200, 200), split="space")
    assert run.bytes_between_workers == 0


@pytest.mark.parametrize(("is_training", "side"), [(True, 2048), (False, 8192)])
def test_bands_fill_a_cpus_memory_only_for_a_clear_gain(
    in_process, pin_plan, monkeypatch, is_training, side
):
    @torch.set_grad_enabled(is_training)
    def exchanges(model, *shape):
        pin_plan(
            force="spread",
            workers=[1e10, 1e10],
            memory=16 << 30,
            latency=0.001,
            bytes_per_second=1e9,
        )
        text = ap.explain(ap.distribute(model.eval(), in_process), torch.zeros(1).expand(shape))
        return "exchange borders" in text

    assert exchanges(upscaler(blocks=4), 1, 3, 256, 256)
    assert not exchanges(UNet(8), 1, 1, side, side)
    monkeypatch.setattr(search, "CPU_STATE_BYTES", 1 << 40)
    assert exchanges(UNet(8), 1, 1, side, side)


def test_a_slower_link_makes_exchanges_rarer(in_process, pin_plan):
    def exchanges(latency):
        pin_plan(latency=latency, workers=[1e9, 1e9])
        fast = ap.distribute(deep_net(30, 16), in_process, split="space")
        return int(re.search(r"borders (\d+) time", ap.explain(fast, randn(1, 3, 200, 200)))[1])

    assert exchanges(0.0001) > 2 * exchanges(1.0)


@pytest.mark.parametrize("is_training", [False, True])
def test_explain_gives_the_bytes_in_each_direction(cluster, pinned, unseen_weights, is_training):
    model, x = deep_net(12, 16), randn(1, 3, 300, 200).requires_grad_(is_training)
    fast = ap.distribute(model, cluster, split="space")
    with torch.set_grad_enabled(is_training), exchanging(ends=None):
        text, out = ap.explain(fast, x), fast(x)
        if is_training:
            out.sum().backward()
    run, units = fast.last_run, {"kB": 1e3, "MB": 1e6}
    for direction, actual, cause in [
        ("To the workers", run.bytes_sent, "1.4 MB of input"),
        ("To the master", run.bytes_received, "1.4 MB of output"),
        ("Between the workers", run.bytes_between_workers, "of borders"),
    ]:
        (line,) = re.findall(f"{direction}: .*", text)
        said = sum(float(n) * units[unit] for n, unit in re.findall(r"([\d.]+) (.B)", line))
        assert cause in line
        assert said == pytest.approx(actual, rel=0.15)


def test_explain_knows_that_wire_narrows_only_floats(in_process, pinned):
    model, x = Net(lambda self, x: self.conv(x).argmax(1), conv=conv()), randn(1, 3, 300, 200)
    fast = ap.distribute(model, in_process, split="space", wire=torch.bfloat16)
    text = ap.explain(fast, x)
    assert "0.4 MB of input" in text
    assert "0.5 MB of output" in text


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_batch_norm_that_serves_many_layers_ends_no_run(cluster, pinned, momentum):
    norm, x = nn.BatchNorm2d(3, momentum=momentum).double(), randn(1, 3, 120, 80)
    model = nn.Sequential(*(layer for _ in range(8) for layer in (conv(), norm, nn.Tanh())))
    assert check(model, cluster, x, split="space").bytes_received < 3 * x.nbytes


def test_a_shared_batch_norm_is_current_when_it_is_read_or_runs_on_the_master(in_process):
    def forward(self, x):
        x = self.norm(self.conv(self.norm(self.conv(x))))
        x = x + self.norm.running_mean[:, None, None]
        x = checkpoint(self.norm, self.norm(self.conv(x)), use_reentrant=False)
        return x + self.norm.running_var[:, None, None]

    model = Net(forward, conv=conv(), norm=nn.BatchNorm2d(3).double())
    check(model, in_process, randn(2, 3, 12, 12), split="space")


def test_asking_for_a_tensors_type_ends_no_run(in_process):
    def forward(self, x):
        y = self.conv(x)
        return self.conv(y) if y.type() == "torch.DoubleTensor" else -y

    run = check(Net(forward, conv=conv()), in_process, randn(1, 3, 20, 20), split="space")
    assert run.on_master == {}


@pytest.mark.parametrize("name", ["SwinIR", "NAFNet", "Restormer"])
def test_no_inner_activation_of_a_restoration_network_reaches_the_master(cluster, pinned, name):
    model, x = randomize(ZOO[name][0]().double()).eval(), randn(1, 3, 128, 128)
    fast = ap.distribute(model, cluster, split="space")
    with torch.no_grad():
        fast(x)
        torch.testing.assert_close(out := fast(x), model(x), **EXACT)
    run = fast.last_run
    assert (run.on_master, len(run.jobs_by_worker)) == ({}, 2)
    assert run.bytes_sent + run.bytes_received <= 1.5 * (x.nbytes + out.nbytes)


def test_ten_times_the_batch_norms_send_ten_times_the_bytes(cluster, pinned):
    def traffic(layers):
        model = nn.Sequential(*(nn.Sequential(conv(), nn.BatchNorm2d(3)) for _ in range(layers)))
        run = check(model.double(), cluster, randn(4, 3, 4, 4), split="batch")
        return run.bytes_sent + run.bytes_received

    assert traffic(60) < 12 * traffic(6)


@pytest.mark.parametrize("is_training", [False, True])
def test_activations_of_ten_times_a_workers_memory_cost_little_more_arithmetic(
    monkeypatch, pinned, is_training
):
    memory, x = 1 << 20, randn(1, 3, 416, 400)
    model, runs = deep_net(2 if is_training else 6, 8), calls_of(monkeypatch, BandPasses, "forward")
    assert x.nbytes / 3 * 8 > 10 * memory
    with InProcessCluster(2, memory) as cluster, torch.set_grad_enabled(is_training):
        check(model, cluster, x, split="space")
    (passes,) = runs
    whole, stages = passes.program.graph, passes._routes.stages
    computed = sum(
        cost.flops(graph, value) * volume(held[value]) / np.prod(graph[value].shape)
        for program, graph in ((stage.program, stage.program.graph) for stage in stages)
        for held in (program.layout(tile).held for tile in program.tiles)
        for value in held
    )
    assert computed <= 1.3 * sum(cost.flops(whole, value) for value in range(len(whole)))


def test_backward_can_run_twice(cluster, pinned):
    model, x = deep_net(2), randn(1, 3, 20, 20)
    with exchanging():
        out = ap.distribute(model, cluster, split="space")(x)
    expected = torch.autograd.grad(model(x).square().sum(), model.parameters())
    for _ in range(2):
        actual = torch.autograd.grad(out.square().sum(), model.parameters(), retain_graph=True)
        torch.testing.assert_close(actual, expected, **EXACT)


def test_several_calls_can_wait_for_one_backward_pass(cluster, pinned):
    model, images = deep_net(2, norm=True), [randn(1, 3, size, 20) for size in (20, 24, 20)]
    fast = ap.distribute(model, cluster, split="space")
    with exchanging():
        losses = [sum(call(x).square().sum() for x in images) for call in (fast, model)]
    torch.testing.assert_close(
        *(torch.autograd.grad(x, model.parameters()) for x in losses), **EXACT
    )


def test_infer_into_exchanges_borders_too(cluster, pinned):
    model, source = deep_net(20, 8), np.random.default_rng(0).random((3, 120, 90))
    fast, out = ap.distribute(model, cluster, split="space"), np.empty_like(source)
    ap.infer_into(fast, source, out)
    expected = model(torch.from_numpy(source)[None])[0]
    torch.testing.assert_close(torch.from_numpy(out), expected, **EXACT)
    assert fast.last_run.bytes_between_workers > 0
    assert fast.last_run.bytes_received < 1.2 * out.nbytes
