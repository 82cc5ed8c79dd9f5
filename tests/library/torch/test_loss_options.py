import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support.networks import assert_tensors_close
from ulr_array.torch import ReducedHead, reduced_loss, refit


def test_segmentation_has_torchs_loss(device):
    weight = torch.tensor([0.2, 3.0, 1.0])
    options = {"class_weight": weight, "label_smoothing": 0.1, "feature_dim": 1}
    model = nn.Sequential(nn.Conv2d(2, 5, 1), ReducedHead(5, 3, "logistic", **options))
    x = torch.randn(4, 2, 6, 7)
    labels = ((x[:, 0] > 0).long() + (x[:, 1] > 1)).masked_fill(torch.rand(4, 6, 7) < 0.2, -100)
    z, head = model[0](x).detach().requires_grad_(), model[1]

    def theirs():
        return functional.cross_entropy(head(z), labels, weight, label_smoothing=0.1)

    head(z, labels)
    for is_training in (True, False):
        expected, found = theirs(), head.train(is_training)(z, labels)
        assert_tensors_close(
            [found, *torch.autograd.grad(found, z)], [expected, *torch.autograd.grad(expected, z)]
        )
    before = theirs()
    refit(model, [(x, labels)])
    assert theirs() < 0.9 * before


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_an_ignored_label_leaves_out_only_its_entry(device, dtype):
    z, y = torch.randn(20, 4), torch.randint(2, (20, 3)).to(dtype)
    y[0, 1] = -100
    head = ReducedHead(4, 3, "binary", pos_weight=torch.tensor(4.0))
    head(z, y)
    expected = functional.binary_cross_entropy_with_logits(
        head(z)[y >= 0], y[y >= 0].float(), pos_weight=torch.tensor(4.0)
    )
    assert_tensors_close([head(z, y)], [3 * expected])
    assert head.skipped == 0


@pytest.mark.parametrize("loss", ["squared", "huber"])
def test_rarely_seen_outputs_train_as_well_as_under_a_linear_layer(loss):
    mixing, errors = torch.randn(6, 4) / 2, []
    first, test = nn.Sequential(nn.Linear(6, 32), nn.Tanh()), torch.randn(2000, 6)
    for head in (nn.Linear(32, 4), ReducedHead(32, 4, loss)):
        body = copy.deepcopy(first)
        optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], 1e-2)
        for x in torch.randn(300, 32, 6):
            mask = torch.rand(32, 4) < torch.tensor([1, 0.7, 0.1, 0.04])
            y = (2 + (x @ mixing).sin()).masked_fill(~mask, torch.nan)
            optimizer.zero_grad()
            if isinstance(head, nn.Linear):
                functional.mse_loss(head(body(x))[mask], y[mask]).backward()
            else:
                head(body(x), y, mask=mask).backward()
            optimizer.step()
        errors.append((head(body(test)) - 2 - (test @ mixing).sin()).square().mean(0))
    assert (errors[1] < 1.2 * errors[0]).all()


def test_the_masked_stateless_loss_has_its_derivatives():
    z, y = (torch.randn(2, n, 6, dtype=torch.float64, requires_grad=True) for n in (3, 2))
    mask = torch.rand(2, 2, 6) < 0.7
    torch.autograd.gradcheck(lambda *x: reduced_loss(*x, 0.1, mask=mask, feature_dim=1), (z, y))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_options_survive_compiling_and_saving(tmp_path):
    head = ReducedHead(4, 3, "binary", pos_weight=[1, 2, 3], label_smoothing=0.1, feature_dim=1)
    torch.save(head, tmp_path / "head.pt")
    twin = torch.compile(
        torch.load(tmp_path / "head.pt", weights_only=False), backend="aot_eager", fullgraph=True
    )
    z, y = torch.randn(8, 4, 5), torch.rand(8, 3, 5)
    for _ in range(3):
        assert_tensors_close([twin(z, y, mask=y > 0.2)], [head(z, y, mask=y > 0.2)])
