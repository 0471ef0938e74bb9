"""Random models in random surroundings against plain PyTorch: checkpoints, torch.compile, hooks,
subclasses, dropout, and a planner that changes its mind between any two runs."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import add_package as ap
from support import EXACT, SPLITS, Net, Tagged, conv, layout, randn, randomize


def resized(self, x):
    size = torch.tensor(x.shape[2:])
    return F.interpolate(x[..., 1:, :], size=(size[0], size[1]))


def with_computed_statistics(self, x):
    return F.batch_norm(x, x.detach().mean((0, 2, 3)), torch.ones(3).double(), training=True)


LAYERS = {
    "conv": conv,
    "batch norm": lambda: nn.BatchNorm2d(3),
    "group norm": lambda: nn.GroupNorm(1, 3),
    "tanh": nn.Tanh,
    "relu in place": lambda: nn.Sequential(conv(kernel=1), nn.ReLU(inplace=True)),
    "dropout": lambda: nn.Dropout(0.3),
    "dropout of channels": lambda: nn.Dropout2d(0.3),
    "alpha dropout": lambda: nn.AlphaDropout(0.2),
    "noise": lambda: Net(lambda self, x: x + torch.randn_like(x)),
    "residual": lambda: Net(lambda self, x: x + self.a(x), a=conv()),
    "transposed": lambda: Net(lambda self, x: x.transpose(2, 3)),
    "cropped": lambda: Net(lambda self, x: F.pad(x, (1, 1))[..., 2:]),
    "no rule": lambda: Net(lambda self, x: x.sort(2).values),
    "branch": lambda: Net(lambda self, x: x.sin() if x.sum() > 0 else x.cos()),
    "resized": lambda: Net(resized),
    "computed statistics": lambda: Net(with_computed_statistics),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(conv()),
}
WRAPPINGS = {
    "nothing": lambda call: call,
    "checkpoint": lambda call: partial(checkpoint, call, use_reentrant=False),
    "checkpoint with more": lambda call: partial(
        checkpoint, lambda x: call(x.sin()).tanh(), use_reentrant=False
    ),
    "reentrant checkpoint": lambda call: partial(checkpoint, call, use_reentrant=True),
    "compiled": lambda call: torch.compile(call, backend="eager"),
}
HOOKS = {
    "none": None,
    "keeps": lambda kept, module, args, y: kept.append(y),
    "keeps a view": lambda kept, module, args, y: kept.append(y[:, 1]),
    "keeps its input": lambda kept, module, args, y: kept.append(args[0].detach()),
    "replaces": lambda kept, module, args, y: y * 0.5,
    "scales the gradient": lambda kept, module, args, y: (
        (y.requires_grad and y.register_hook(lambda gradient: gradient * 2) and None) or None
    ),
}
ENDINGS = {"tensor": lambda y: y, "view": lambda y: y.flatten(1), "mean": lambda y: y.mean((2, 3))}


def mostly(usual, choices):
    return st.sampled_from([usual] * len(choices) + list(choices))


blocks = st.tuples(
    st.sampled_from(list(LAYERS)), mostly("nothing", WRAPPINGS), mostly("none", HOOKS)
)
decisions = st.sampled_from(["local", "spread", "as before", "as before"])
calls = st.fixed_dictionaries(
    {
        "size": st.sampled_from([6, 6, 7]),
        "kind": st.sampled_from([torch.Tensor, torch.Tensor, Tagged]),
        "format": st.sampled_from([torch.contiguous_format, torch.channels_last]),
        "training": st.sampled_from([True, True, False]),
        "gradients": st.sampled_from([True, True, True, False]),
        "before forward": decisions,
        "before backward": decisions,
    }
)


def wrapped(call, wrapping, *, is_oracle):
    """The oracle is never compiled, because Dynamo has quirks of its own with subclasses."""
    return call if is_oracle and wrapping == "compiled" else WRAPPINGS[wrapping](call)


def assemble(layers, chosen, ending, *, is_oracle):
    """Returns the model, and the list to which its hooks add."""
    kept, steps = [], []
    for layer, (_, wrapping, hook) in zip(layers[1:], chosen, strict=True):
        if HOOKS[hook]:
            layer.register_forward_hook(partial(HOOKS[hook], kept))
        steps.append(wrapped(layer, wrapping, is_oracle=is_oracle))

    def forward(self, x):
        x = self.layers[0](x)
        for step in steps:
            x = step(x)
        return ENDINGS[ending](x)

    return Net(forward, layers=layers), kept


def plainly(tensors):
    return [None if x is None else x.as_subclass(torch.Tensor) for x in tensors]


def run(model, kept, call, x, settings, decide):
    model.train(settings["training"]).zero_grad()
    x = x.clone(memory_format=settings["format"]).as_subclass(settings["kind"]).requires_grad_()
    kept.clear()
    torch.manual_seed(1)
    decide(settings["before forward"])
    with torch.set_grad_enabled(settings["gradients"]):
        y = call(x)
    seen = list(kept)
    decide(settings["before backward"])
    if y.requires_grad:
        y.backward(torch.randn(y.shape, dtype=y.dtype))
    numbers = {
        "result": plainly([y]),
        "kept": plainly(seen),
        "gradients": plainly(tensor.grad for tensor in (x, *model.parameters())),
        "buffers": list(model.buffers()),
        "next random number": torch.rand(()),
    }
    return numbers, [(layout(tensor), vars(tensor)) for tensor in (y, *seen)]


@given(
    st.lists(blocks, min_size=1, max_size=4),
    st.sampled_from(list(ENDINGS)),
    st.sampled_from(list(WRAPPINGS)),
    mostly("auto", SPLITS),
    st.lists(calls, min_size=2, max_size=3),
)
def test_nothing_around_a_model_changes_a_number(
    in_process, decide, chosen, ending, around, split, sequence
):
    torch.compiler.reset()
    torch.manual_seed(0)
    decide("local")
    layers = nn.ModuleList([conv(), *(LAYERS[name]() for name, *_ in chosen)])
    layers = randomize(layers.double())
    plain, twin = (
        assemble(copy.deepcopy(layers), chosen, ending, is_oracle=o) for o in (True, False)
    )
    fast = ap.distribute(twin[0], in_process, split=split)
    ways = wrapped(plain[0], around, is_oracle=True), wrapped(fast, around, is_oracle=False)
    for settings in sequence:
        if any(wrapping == "compiled" for _, wrapping, _ in chosen) and split == "auto":
            settings["kind"] = torch.Tensor  # A call that stays local is really compiled.
        x = randn(2, 3, settings["size"], 6)
        expected, expected_forms = run(*plain, ways[0], x, settings, lambda decision: None)
        actual, forms = run(*twin, ways[1], x, settings, decide)
        torch.testing.assert_close(actual, expected, **EXACT)
        assert forms == expected_forms
        is_spread = settings["before forward"] == settings["before backward"] == "spread"
        assert fast.last_run.jobs > 0 or (split == "auto" and not is_spread)
