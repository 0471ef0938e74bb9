"""The center's part of many_hosts.py, and each host's share of its limits."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Subset

import add_package as ap
import works
from add_package.bench import models
from add_package.bench.workloads import check, difference
from harness import answer_orders
from peers.limit import limit

PHOTOGRAPHS, BATCH = 1200, 20
TITLES = {
    "denoiser": works.WORKS["large-denoiser"].title,
    "predict": f"predict, ResNet-18 on {PHOTOGRAPHS:,} JPEGs",
    "train_steps": "An epoch of train_steps, Fashion-MNIST",
}
Call = Callable[[], object]


def photographs(folder: Path) -> torch.utils.data.Dataset:
    from own_files_contest import photographs_in

    return photographs_in(folder / "photographs")


def resnet() -> torch.nn.Module:
    return works.WORKS["resnet-inference"].model()


def training(part: slice = slice(None)) -> tuple[torch.nn.Module, Callable, DataLoader]:
    import fashion

    torch.manual_seed(0)
    model, data = models.fashion_cnn(), fashion.fashion_mnist["load"](train=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    data = torch.utils.data.TensorDataset(*(tensor[part].clone() for tensor in data.tensors))
    return model, fashion.step_of(model, optimizer), DataLoader(data, fashion.BATCH, shuffle=True)


def write_reference(name: str, folder: Path) -> None:
    """Saves what plain PyTorch gives."""
    if name == "denoiser":
        work = works.WORKS["large-denoiser"]
        torch.save(work.call(work.model())(), folder / name)
    elif name == "predict":
        models.vision()  # It makes torchvision load beside any build of torch.
        from own_files_contest import write_photographs

        # The limit's hosts read the copy in the parent, which is not hidden from them.
        for place in (folder, folder.parent):
            write_photographs(str(place / "photographs"), PHOTOGRAPHS)
        model = resnet()
        torch.save([model(x) for x, _ in DataLoader(photographs(folder), BATCH)], folder / name)


def share(name: str, folder: str, index: int, of: int) -> Call:
    """Returns one host's part of a limit, channels-last."""
    if name == "denoiser":
        return works.share("large-denoiser", index, of)
    if name == "predict":
        model, data = (
            resnet().to(memory_format=torch.channels_last),
            photographs(Path(folder).parent),
        )
        loader = DataLoader(Subset(data, range(index, len(data), of)), BATCH)
        return torch.no_grad()(lambda: [model(x) for x, _ in loader])
    import fashion

    model, step, loader = training(slice(index, None, of))
    fashion.channels_last(model)
    return lambda: fashion.plain_loop(step, loader)


def ours(name: str, folder: Path, cluster: ap.Cluster) -> tuple[Call, Callable[[object], str]]:
    """Returns the call, and a function that checks its result and says something of it."""
    if name == "train_steps":
        _, step, loader = training()
        return (
            lambda: ap.train_steps(step, loader, cluster),
            lambda losses: f"The last epoch's mean loss is {torch.stack(losses).mean():.3f}.",
        )
    work, expected = works.WORKS["large-denoiser"], torch.load(folder / name)

    def inspect(result: list[torch.Tensor]) -> str:
        check("add_package", work, gap := difference(result, expected))
        return f"It differs by {gap:.0e}."

    if name == "denoiser":
        return work.call(ap.distribute(work.model(), cluster)), inspect
    model, loader = resnet(), DataLoader(photographs(ap.share(folder)), BATCH)
    return lambda: list(ap.predict(model, loader, cluster)), inspect


def contest(name: str, folder: str, rounds: int, prefixes: list[list[str]]) -> list[dict]:
    times: dict[str, list[float]] = {"add_package": [], "limit": []}
    hosts = limit("many_hosts_contest:share", prefixes, name=name, folder=folder)
    with hosts as at_once, ap.connect() as cluster:
        call, inspect = ours(name, Path(folder), cluster)
        for _ in range(2 + rounds):
            for who, run in (("limit", at_once), ("add_package", call)):
                started, result = time.perf_counter(), run()
                times[who].append(time.perf_counter() - started)
            note = inspect(result)
    return [
        {"who": who, "seconds": statistics.median(calls[2:]), "calls": calls, "note": note}
        for who, calls in times.items()
    ]


if __name__ == "__main__":
    answer_orders(contest)
