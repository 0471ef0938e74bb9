"""Whatever a `forward` does, the answer is plain PyTorch's."""

import copy
import gc
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import add_package as ap
from support import EXACT, SPLITS, Net, check, conv, randn, small_cnn


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -3 * gradient


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * x.sigmoid()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]  # Not the derivative: it must be this that runs.


reverse = Reverse.apply

has_torchscript = hasattr(torch.jit, "script")


def scripted(x):
    return x * torch.tanh(x)


if has_torchscript:
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(scripted)


def no_grad_block(self, x):
    y = self.a(x)
    with torch.no_grad():
        scale = self.b(y).abs()
        peak = y.max().item()
    return self.b(y * scale / peak)


def in_place_under_no_grad(self, x):
    y = self.a(x) * 1
    with torch.no_grad():
        y.clamp_(-0.1, 0.1)
    return self.b(y)


def in_place_on_view(self, x):
    y = self.a(x)
    y[:, 1:2].mul_(3)
    return self.b(y)


def in_place_on_base(self, x):
    y = self.a(x)
    flat = y.flatten(1)
    y.relu_()
    return flat * 2, self.b(y)


def assignment(self, x):
    y = self.a(x)
    y[:, 0, 2:4] = self.b(y.clone())[:, 1, :2]
    return self.b(y)


def operand_changed_later(self, x):
    offset, shift = x * 2, torch.ones(3, 1, 1, dtype=x.dtype)
    y = self.a(x) + offset + shift
    offset.mul_(5)
    shift.numpy()[:] = 7
    return self.b(y + offset + shift)


def weight_changed_later(self, x):
    with torch.no_grad():
        y = self.a(x)
        self.a.weight.data.mul_(2)
        return self.a(y)


def branches_on_value(self, x):
    y = self.a(x)
    return self.b(y) if y.sum() > 0 else -self.b(y) * float(y.detach().std())


def in_another_thread(self, x):
    y, results = self.a(x), []
    thread = threading.Thread(target=lambda: results.append(y.sin()))
    thread.start()
    thread.join()
    return self.b(results[0])


def frozen_for_a_while(self, x):
    y = self.b(self.a(x))
    self.b.weight.requires_grad = False
    self.b.bias.requires_grad_(False)
    z = self.b(y) * y.mean().item()
    self.b.requires_grad_(True)
    return y + z


def checkpointed_and_returned(self, x):
    y = self.a(x)
    return self.a(checkpoint(self.b, y, use_reentrant=False)), y


def statistics_read_at_once(self, x):
    y = self.norm(self.a(x))
    return self.norm(self.b(y) + self.norm.running_mean.clone().view(3, 1, 1))


def statistics_read_through_numpy(self, x):
    alias = self.norm.running_mean.numpy()
    return self.b(self.norm(self.a(x))) * float(alias.sum())


def computed_statistics(self, x):
    y = self.a(x)
    mean, var = y.detach().mean((0, 2, 3)), y.detach().var((0, 2, 3))
    return self.b(F.batch_norm(y, mean, var, training=True)), mean, var


def sizes_in_tensors(self, x):
    y, hw = self.a(x), torch.tensor([6, 10])
    y = self.b(F.interpolate(y, size=(hw[0], hw[1])))
    y = (y * 2).view(4, 3, hw[1], hw[0]).tanh().split([hw[0], hw[1] - hw[0]], 2)[0]
    y = F.adaptive_avg_pool2d(self.b(y).narrow(2, hw[0] - 5, hw[0] - 2), (hw[0], hw[1]))
    return F.pad(y + 1, (hw[0], 1), value=torch.tensor(2.0)).chunk(hw[0] // 2, 1)


def computed_sizes(self, x):
    y = self.a(x)
    size = (y.detach() * 0 + 3).amax().long()
    return self.b(y).reshape(4, size, -1), F.interpolate(self.b(y), size=(size * 2, size))


class Marked(torch.Tensor):
    pass


FORWARDS = {
    "custom Function": lambda self, x: self.b(Swish.apply(self.a(x))),
    "Function bound early": lambda self, x: self.b(reverse(self.a(x))),
    "Function on a weight": lambda self, x: F.conv2d(self.a(x), reverse(self.b.weight)),
    "checkpoint": lambda self, x: self.a(checkpoint(self.b, self.a(x), use_reentrant=False)),
    "reentrant checkpoint": lambda self, x: self.a(
        checkpoint(self.b, self.a(x), use_reentrant=True)
    ),
    "checkpoint's input is returned": checkpointed_and_returned,
    "frozen for a while": frozen_for_a_while,
    "vmap inside": lambda self, x: self.b(torch.vmap(torch.sin)(self.a(x))),
    "grad inside": lambda self, x: self.b(torch.func.grad(lambda y: y.sin().sum())(self.a(x))),
    "no_grad block": no_grad_block,
    "in place under no_grad": in_place_under_no_grad,
    "in place on a view": in_place_on_view,
    "in place on a view's base": in_place_on_base,
    "assignment": assignment,
    "operand changed later": operand_changed_later,
    "weight changed later": weight_changed_later,
    "branch on a value": branches_on_value,
    "op without a rule": lambda self, x: self.b(torch.fft.fft2(self.a(x)).abs().sort(2).values),
    "tensor index": lambda self, x: self.b(self.a(x)[:, torch.tensor([2, 0, 1])]),
    "through NumPy": lambda self, x: self.b(torch.from_numpy(self.a(x).detach().numpy() * 2)),
    "through .data": lambda self, x: self.b(self.a(x).data),
    "shared layer": lambda self, x: self.a(self.a(self.a(x))),
    "unused branch": lambda self, x: (self.b(x), self.a(x))[1],
    "convolution of a constant": lambda self, x: x + self.a(torch.ones(1, 3, 11, 9).double()),
    "activation as filter": lambda self, x: F.conv2d(self.a(x), self.b(x)[:, :, :3, :3]),
    "factories": lambda self, x: (y := self.a(x)) + y.new_ones(y.shape) * torch.ones_like(y),
    "stochastic depth": lambda self, x: (
        (y := self.a(x)) * y.new_empty(len(y), 1, 1, 1).bernoulli_()
    ),
    "weight follows activation": lambda self, x: (
        (y := self.a(x)) + self.b.bias[:, None, None].expand_as(y)
    ),
    "another thread": in_another_thread,
    "nested outputs": lambda self, x: {"x": x, "ys": [y := self.a(x), (y[:, 0], self.b(y), None)]},
    "running statistics read at once": statistics_read_at_once,
    "running statistics read through NumPy": statistics_read_through_numpy,
    "computed running statistics": computed_statistics,
    "sizes in a tensor": sizes_in_tensors,
    "sizes from an activation": computed_sizes,
    "dropout": lambda self, x: self.b(F.dropout(self.a(x), 0.3)) * torch.rand(()),
    "cond": lambda self, x: self.b(
        torch.cond(x.sum() > 0, lambda y: y * self.b.bias[0], torch.sin, (self.a(x),))
    ),
    "as_subclass": lambda self, x: self.b(self.a(x).as_subclass(Marked)).as_subclass(torch.Tensor),
}
if has_torchscript:
    FORWARDS["TorchScript"] = lambda self, x: self.b(scripted(self.a(x)))


def two_layers(forward):
    return Net(forward, a=conv(), b=conv(), norm=nn.BatchNorm2d(3).double())


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", FORWARDS)
def test_forward_gives_plain_pytorchs_answer(cluster, name, split):
    check(two_layers(FORWARDS[name]), cluster, randn(4, 3, 11, 9), split=split, remote=0.5)


@pytest.mark.parametrize("name", FORWARDS)
def test_forward_gives_that_answer_when_auto_keeps_it_at_home(cluster, name):
    assert check(two_layers(FORWARDS[name]), cluster, randn(4, 3, 11, 9), remote=None).jobs == 0


def test_the_report_names_each_op_on_the_master_and_why(cluster):
    model = two_layers(
        lambda self, x: checkpoint(self.b, self.a(x).sort(2)[0], use_reentrant=False)
    )
    run = check(model, cluster, randn(2, 3, 8, 8), split="batch", remote=0.5)
    assert run.remote_fraction == 0.5
    assert run.on_master["sort"] == "it has no rule"
    assert "checkpoint" in run.on_master["conv2d"]
    assert "on the master: sort, because it has no rule" in str(run)


@pytest.mark.parametrize("split", SPLITS)
def test_grad_cam_sees_the_whole_activation_and_its_gradient(cluster, split):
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

    fast, actual = explain(lambda model: ap.distribute(model, cluster, split=split))
    torch.testing.assert_close(actual, explain(lambda model: model)[1], **EXACT)
    assert [type(x) for x in actual["activations"]] == [torch.Tensor] * 2
    assert fast.last_run.remote_fraction == 1


def test_a_tensor_that_is_only_kept_still_gets_its_gradient(cluster):
    def forward(self, x):
        self.features = self.a(x)
        return self.b(self.features.tanh()) + self.features

    model, x = two_layers(forward), randn(2, 3, 8, 8)
    expected = torch.autograd.grad(model(x).sum(), model.features)
    fast = ap.distribute(model, cluster, split="space", tile=4)
    torch.testing.assert_close(
        torch.autograd.grad(fast(x).sum(), model.features), expected, **EXACT
    )
    assert fast.last_run.remote_fraction == 1


def test_returned_views_share_memory_and_copies_do_not(cluster):
    model = two_layers(lambda self, x: (y := self.a(x), y[:, 1], y.clone()))
    for split in ("batch", "auto"):
        with torch.no_grad():
            base, view, clone = ap.distribute(model, cluster, split=split)(randn(2, 3, 4, 4))
        base.fill_(5)
        assert (view == 5).all()
        assert (clone != 5).all()


@pytest.mark.parametrize("split", ["space", "auto"])
@pytest.mark.parametrize(
    "view",
    [torch.flatten, lambda y: y[:, 1:], lambda y: y.transpose(1, 2)[0], lambda y: y.detach()],
)
def test_what_a_hook_keeps_is_an_ordinary_tensor_after_the_call(cluster, split, view):
    model, x, kept = two_layers(lambda self, x: view(self.a(x))), randn(2, 3, 4, 4), []
    model.a.register_forward_hook(lambda module, args, y: kept.extend([y, weakref.ref(y)]))
    y = ap.distribute(model, cluster, split=split)(x)
    assert (type(kept[0]), type(y), vars(kept[0]), kept[1]()) == (*[torch.Tensor] * 2, {}, kept[0])
    torch.testing.assert_close((kept[0], y), (model.a(x), model(x)), **EXACT)
    with torch.no_grad():
        kept[0].fill_(7)
    assert (y == 7).all()


def test_the_models_tensors_can_still_be_resized_after_a_call(cluster):
    model = small_cnn(norm=True).eval()
    fast = ap.distribute(model, cluster, split="batch")
    fast(randn(2, 3, 8, 8)), fast(randn(2, 3, 8, 8))
    assert all(x.untyped_storage().resizable() for x in model.state_dict().values())


def test_heads_that_share_no_gradient_are_differentiated_one_after_the_other(cluster):
    model = two_layers(lambda self, x: (y := self.a(x).tanh(), self.b(y.detach())))
    twin, x = copy.deepcopy(model), randn(2, 3, 8, 8)
    for head in (*model(x), *ap.distribute(twin, cluster, split="batch")(x)):
        head.square().sum().backward()
    torch.testing.assert_close(twin.a.weight.grad, model.a.weight.grad, **EXACT)
    torch.testing.assert_close(twin.b.weight.grad, model.b.weight.grad, **EXACT)


@dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor


def test_keywords_dicts_and_dataclasses_go_in_and_come_out(cluster):
    def forward(self, pair, *, extras, scale=1):
        return Pair(self.a(pair.left) * scale + pair.right, self.b(extras["image"]))

    model, (x, y, z) = two_layers(forward), randn(3, 2, 3, 8, 8)
    fast = ap.distribute(model, cluster, split="space")
    actual, expected = (f(Pair(x, y), extras={"image": z}, scale=2) for f in (fast, model))
    assert type(actual.left) is type(actual.right) is torch.Tensor
    torch.testing.assert_close(vars(actual), vars(expected), **EXACT)
    assert fast.last_run.remote_fraction == 1


def test_a_branch_on_the_shape_runs_anew_in_each_call(cluster):
    model = two_layers(
        lambda self, x: self.a(x) if self.a(x).shape[2] % 2 else self.b(x)[:, :, ::2]
    )
    fast = ap.distribute(model, cluster, split="space", tile=200)
    for height in (640, 321, 640):
        x = randn(1, 3, height, 6)
        torch.testing.assert_close(fast(x), model(x), **EXACT)
        assert fast.last_run.jobs > 1


def test_a_model_that_is_no_cnn_gives_the_right_answer(cluster):
    encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    parts = {
        "embed": nn.Embedding(9, 8),
        "encoder": encoder,
        "lstm": nn.LSTM(8, 4, batch_first=True),
    }
    model = Net(lambda self, x: self.lstm(self.encoder(self.embed(x)))[0], **parts).double()
    for split in [*SPLITS, "auto"]:
        model.zero_grad()
        check(model, cluster, torch.randint(9, (4, 6)), split=split, remote=None)


@pytest.mark.skipif(not has_torchscript, reason="this torch has no TorchScript")
def test_a_scripted_model_gives_the_right_answer(cluster):
    with warnings.catch_warnings(action="ignore"):
        whole, inner = torch.jit.script(small_cnn()), torch.jit.script(conv())
    for model, remote in ((whole, 0), (nn.Sequential(conv(), inner, conv()), 1)):
        report = ap.verify(ap.distribute(model, cluster, split="batch"), randn(2, 3, 8, 8))
        assert report.output_difference + report.gradient_difference < 1e-9
        assert report.remote_fraction == remote


def test_vmap_and_forward_mode_run_on_the_master_and_say_so(cluster):
    model, x = small_cnn(), randn(2, 2, 3, 8, 8)
    fast = ap.distribute(model, cluster, split="batch")
    torch.testing.assert_close(torch.vmap(fast)(x), torch.vmap(model)(x), **EXACT)
    assert "torch.func" in fast.last_run.on_master["forward"]
    actual, expected = (torch.func.jvp(f, (x[0],), (x[1],)) for f in (fast, model))
    torch.testing.assert_close(actual, expected, **EXACT)


def test_an_error_in_forward_leaves_pytorch_as_it_was(cluster):
    def forward(self, x):
        self.kept = self.a(x)
        raise KeyError("the user's own")

    model, x = two_layers(forward), randn(2, 3, 8, 8)
    with pytest.raises(KeyError, match="the user's own"):
        ap.distribute(model, cluster, split="batch")(x)
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)
    assert type(model.a(x)) is torch.Tensor
    torch.testing.assert_close(model.kept + 0, model.a(x), **EXACT)


def test_layers_fuse_without_the_help_of_the_garbage_collector(cluster):
    model = nn.Sequential(*[layer for _ in range(5) for layer in (conv(), nn.Mish())])
    gc.disable()
    try:
        assert check(model, cluster, randn(4, 3, 7, 13), split="batch", tile=2).jobs == 2 + 2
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


def test_compiled_code_that_reads_a_deferred_tensors_memory_gets_an_error(cluster):
    model = two_layers(lambda self, x: torch.utils.dlpack.to_dlpack(self.a(x).detach()))
    with pytest.raises(RuntimeError, match="data pointer"):
        ap.distribute(model, cluster, split="batch")(randn(2, 3, 4, 4))


def test_workers_follow_the_default_dtype(cluster):
    model = two_layers(lambda self, x: ((y := self.a(x)) > 0) * 1000.1 - 1000 + y)
    torch.set_default_dtype(torch.float64)
    try:
        check(model, cluster, randn(2, 3, 6, 6), split="batch")
    finally:
        torch.set_default_dtype(torch.float32)
