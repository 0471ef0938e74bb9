"""What `train_epoch` refuses."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

import add_package as ap
from training_fixtures import cnn, loader, patterns, sgd


class Stream(IterableDataset):
    def __iter__(self):
        return iter(patterns())


class OwnLoader(DataLoader):
    def __iter__(self):
        return super().__iter__()


def of_batches(form):
    return lambda model: {"loader": loader(collate_fn=form)}


REFUSED = {
    "iterable data set": lambda model: {"loader": DataLoader(Stream())},
    "not a DataLoader": lambda model: {"loader": [patterns()[:4]]},
    "__iter__ of its own": lambda model: {"loader": OwnLoader(patterns())},
    "gave a tuple of 3.*collate_fn": of_batches(lambda samples: (1, 2, 3)),
    "gave a dict": of_batches(lambda samples: {"x": 1, "y": 2}),
    "gave a Tensor": of_batches(lambda samples: torch.ones(2)),
    "gave no batch": lambda model: {"loader": loader(batch_size=999, drop_last=True)},
    "does not belong": lambda model: {"optimizer": sgd(copy.deepcopy(model))},
    "LBFGS needs a closure": lambda model: {"optimizer": torch.optim.LBFGS(model.parameters())},
    "is frozen": lambda model: {"model": model.requires_grad_(False)},
    "the class SGD": lambda model: {"optimizer": torch.optim.SGD},
    "the class CrossEntropyLoss": lambda model: {"loss_fn": nn.CrossEntropyLoss},
    "not an nn.Module": lambda model: {"model": model.forward},
    "needs the result of ap.connect": lambda model: {"cluster": "localhost"},
    "another optimizer": lambda model: {"scheduler": lr_scheduler.StepLR(sgd(model), 1)},
    r"scheduler.step\(loss\)": lambda model: {
        "scheduler": lr_scheduler.ReduceLROnPlateau(sgd(model))
    },
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_before_anything_travels(master, spread, monkeypatch, message):
    monkeypatch.setattr(master._queue, "submit", lambda job: pytest.fail("a job was sent"))
    model = cnn()
    before = copy.deepcopy(model.state_dict())
    given = {
        "model": model,
        "loader": loader(),
        "loss_fn": F.cross_entropy,
        "optimizer": sgd(model),
    }
    with pytest.raises(ap.Error, match=message):
        ap.train_epoch(**given | {"cluster": master} | REFUSED[message](model))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
