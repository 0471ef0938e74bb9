"""Whatever a `forward` does, the answer is plain PyTorch's."""

import copy
import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import add_package as ap
from forward_cases import FORWARDS, has_torchscript, reverse, two_layers
from support import EXACT, SPLITS, Net, check, conv, randn, small_cnn


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", FORWARDS)
def test_forward_gives_plain_pytorchs_answer(in_process, name, split):
    check(two_layers(FORWARDS[name]), in_process, randn(4, 3, 11, 9), split=split, remote=0.5)


@pytest.mark.parametrize("name", FORWARDS)
def test_forward_gives_that_answer_when_auto_keeps_it_local(in_process, name):
    assert check(two_layers(FORWARDS[name]), in_process, randn(4, 3, 11, 9), remote=None).jobs == 0


def test_the_report_names_each_op_on_the_master_and_why(in_process):
    model = two_layers(
        lambda self, x: checkpoint(self.b, self.a(x).sort(2)[0], use_reentrant=False)
    )
    run = check(model, in_process, randn(2, 3, 8, 8), split="batch", remote=0.5)
    assert run.remote_fraction == 0.5
    assert run.on_master["sort"] == "it is not among the ops that workers compute"
    assert "checkpoint" in run.on_master["conv2d"]
    assert "on the master: sort, because it is not among the ops" in str(run)


@pytest.mark.parametrize("split", SPLITS)
def test_grad_cam_sees_the_whole_activation_and_its_gradient(in_process, split):
    def explain(wrap):
        torch.manual_seed(0)
        model, seen = small_cnn(), {"activations": [], "gradients": []}

        def keep(module, args, output):
            seen["activations"].append(output)
            output.retain_grad() if module is model[0] else None

        model[0].register_forward_hook(keep)
        model[2].register_forward_hook(keep)
        model[3].register_full_backward_hook(lambda m, i, o: seen["gradients"].append((i, o)))
        fast = wrap(model)
        score = fast(randn(2, 3, 12, 12)).square().sum()
        seen["direct"] = torch.autograd.grad(score, seen["activations"], retain_graph=True)
        score.backward()
        return fast, {**seen, "retained": seen["activations"][0].grad}

    fast, actual = explain(lambda model: ap.distribute(model, in_process, split=split))
    torch.testing.assert_close(actual, explain(lambda model: model)[1], **EXACT)
    assert [type(x) for x in actual["activations"]] == [torch.Tensor] * 2
    assert fast.last_run.remote_fraction == 1


def test_a_tensor_that_is_only_kept_still_gets_its_gradient(in_process):
    def forward(self, x):
        self.features = self.a(x)
        return self.b(self.features.tanh()) + self.features

    model, x = two_layers(forward), randn(2, 3, 8, 8)
    expected = torch.autograd.grad(model(x).sum(), model.features)
    fast = ap.distribute(model, in_process, split="space", tile=4)
    torch.testing.assert_close(
        torch.autograd.grad(fast(x).sum(), model.features), expected, **EXACT
    )
    assert fast.last_run.remote_fraction == 1


def test_returned_views_share_memory_and_copies_do_not(in_process):
    model = two_layers(lambda self, x: (y := self.a(x), y[:, 1], y.clone()))
    for split in ("batch", "auto"):
        with torch.no_grad():
            base, view, clone = ap.distribute(model, in_process, split=split)(randn(2, 3, 4, 4))
        base.fill_(5)
        assert (view == 5).all()
        assert (clone != 5).all()


@pytest.mark.parametrize("split", ["space", "auto"])
@pytest.mark.parametrize(
    "view",
    [torch.flatten, lambda y: y[:, 1:], lambda y: y.transpose(1, 2)[0], lambda y: y.detach()],
)
def test_what_a_hook_keeps_is_an_ordinary_tensor_after_the_call(in_process, split, view):
    model, x, kept = two_layers(lambda self, x: view(self.a(x))), randn(2, 3, 4, 4), []
    model.a.register_forward_hook(lambda module, args, y: kept.extend([y, weakref.ref(y)]))
    y = ap.distribute(model, in_process, split=split)(x)
    assert (type(kept[0]), type(y), vars(kept[0]), kept[1]()) == (*[torch.Tensor] * 2, {}, kept[0])
    torch.testing.assert_close((kept[0], y), (model.a(x), model(x)), **EXACT)
    with torch.no_grad():
        kept[0].fill_(7)
    assert (y == 7).all()


def test_the_models_tensors_can_still_be_resized_after_a_call(in_process):
    model = small_cnn(norm=True).eval()
    fast = ap.distribute(model, in_process, split="batch")
    fast(randn(2, 3, 8, 8)), fast(randn(2, 3, 8, 8))
    assert all(x.untyped_storage().resizable() for x in model.state_dict().values())


def test_heads_that_share_no_gradient_are_differentiated_one_after_the_other(in_process):
    model = two_layers(lambda self, x: (y := self.a(x).tanh(), self.b(y.detach())))
    twin, x = copy.deepcopy(model), randn(2, 3, 8, 8)
    for head in (*model(x), *ap.distribute(twin, in_process, split="batch")(x)):
        head.square().sum().backward()
    torch.testing.assert_close(twin.a.weight.grad, model.a.weight.grad, **EXACT)
    torch.testing.assert_close(twin.b.weight.grad, model.b.weight.grad, **EXACT)


@dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor


def test_keywords_dicts_and_dataclasses_go_in_and_come_out(in_process):
    def forward(self, pair, *, extras, scale=1):
        return Pair(self.a(pair.left) * scale + pair.right, self.b(extras["image"]))

    model, (x, y, z) = two_layers(forward), randn(3, 2, 3, 8, 8)
    fast = ap.distribute(model, in_process, split="space")
    actual, expected = (f(Pair(x, y), extras={"image": z}, scale=2) for f in (fast, model))
    assert type(actual.left) is type(actual.right) is torch.Tensor
    torch.testing.assert_close(vars(actual), vars(expected), **EXACT)
    assert fast.last_run.remote_fraction == 1


def test_a_branch_on_the_shape_runs_anew_in_each_call(in_process):
    model = two_layers(
        lambda self, x: self.a(x) if self.a(x).shape[2] % 2 else self.b(x)[:, :, ::2]
    )
    fast = ap.distribute(model, in_process, split="space", tile=200)
    for height in (640, 321, 640):
        x = randn(1, 3, height, 6)
        torch.testing.assert_close(fast(x), model(x), **EXACT)
        assert fast.last_run.jobs > 1


def test_a_model_that_is_no_cnn_gives_the_right_answer(in_process):
    encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    parts = {
        "embed": nn.Embedding(9, 8),
        "encoder": encoder,
        "lstm": nn.LSTM(8, 4, batch_first=True),
    }
    model = Net(lambda self, x: self.lstm(self.encoder(self.embed(x)))[0], **parts).double()
    for split in [*SPLITS, "auto"]:
        model.zero_grad()
        check(model, in_process, torch.randint(9, (4, 6)), split=split, remote=None)


@pytest.mark.skipif(not has_torchscript, reason="this torch has no TorchScript")
def test_a_scripted_model_gives_the_right_answer(in_process):
    with warnings.catch_warnings(action="ignore"):
        whole, inner = torch.jit.script(small_cnn()), torch.jit.script(conv())
    for model, remote in ((whole, 0), (nn.Sequential(conv(), inner, conv()), 1)):
        report = ap.verify(ap.distribute(model, in_process, split="batch"), randn(2, 3, 8, 8))
        assert report.output_difference + report.gradient_difference < 1e-9
        assert report.remote_fraction == remote


@pytest.mark.parametrize("size", [8, 80])
def test_vmap_and_forward_mode_run_on_the_master_and_say_so(in_process, size):
    model, x = small_cnn(), randn(2, 2, 3, size, size)
    fast = ap.distribute(model, in_process, split="batch")
    torch.testing.assert_close(torch.vmap(fast)(x), torch.vmap(model)(x), **EXACT)
    assert "torch.func" in fast.last_run.on_master["forward"]
    actual, expected = (torch.func.jvp(f, (x[0],), (x[1],)) for f in (fast, model))
    torch.testing.assert_close(actual, expected, **EXACT)
    with forward_ad.dual_level():
        dual = fast(forward_ad.make_dual(*x))
        torch.testing.assert_close(tuple(forward_ad.unpack_dual(dual)), expected, **EXACT)


@pytest.mark.parametrize("shape", [(1, 3, 64, 64), (8, 1, 64, 64)])
def test_a_large_expanded_input_gives_plain_pytorchs_values_and_layout(in_process, shape):
    model, x = small_cnn(), randn(*shape).expand(8, 3, 64, 64)
    fast = ap.distribute(model, in_process, split="batch")
    torch.testing.assert_close(fast(x), model(x), check_stride=True, **EXACT)
    assert fast.last_run.remote_fraction == 1


def test_an_error_in_forward_leaves_pytorch_as_it_was(in_process):
    def forward(self, x):
        self.kept = self.a(x)
        raise KeyError("the user's own")

    model, x = two_layers(forward), randn(2, 3, 8, 8)
    with pytest.raises(KeyError, match="the user's own"):
        ap.distribute(model, in_process, split="batch")(x)
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)
    assert type(model.a(x)) is torch.Tensor
    torch.testing.assert_close(model.kept + 0, model.a(x), **EXACT)


def test_layers_fuse_without_the_help_of_the_garbage_collector(in_process, pinned):
    model = nn.Sequential(*[layer for _ in range(5) for layer in (conv(), nn.Mish())])
    gc.disable()
    try:
        assert check(model, in_process, randn(4, 3, 7, 13), split="batch", tile=2).jobs == 2 + 2
    finally:
        gc.enable()


def test_threads_that_race_with_the_recording_get_the_right_answer(cluster):
    def forward(self, x):
        y = self.a(x)
        futures = [pool.submit(branch, y) for branch in (self.a, reverse, self.b)]
        return self.a(self.b(y).relu()) + sum(future.result() for future in futures)

    with ThreadPoolExecutor(3) as pool:
        for _ in range(30):
            check(two_layers(forward), cluster, randn(2, 3, 6, 6), split="batch", remote=0.5)


def test_compiled_code_that_reads_a_deferred_tensors_memory_gets_an_error(in_process):
    model = two_layers(lambda self, x: torch.utils.dlpack.to_dlpack(self.a(x).detach()))
    with pytest.raises(RuntimeError, match="data pointer"):
        ap.distribute(model, in_process, split="batch")(randn(2, 3, 4, 4))


def test_workers_follow_the_default_dtype(cluster):
    model = two_layers(lambda self, x: ((y := self.a(x)) > 0) * 1000.1 - 1000 + y)
    torch.set_default_dtype(torch.float64)
    try:
        check(model, cluster, randn(2, 3, 6, 6), split="batch")
    finally:
        torch.set_default_dtype(torch.float32)
