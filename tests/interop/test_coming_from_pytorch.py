"""Runs the PyTorch code of the manual's page, and compares the two sides of each row of its tables."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from manual import ROOT

import jaxflux as jf

torch = pytest.importorskip("torch", reason="needs PyTorch")

PAGE = (ROOT / "docs" / "coming-from-pytorch.md").read_text(encoding="utf-8")
NAMES = {"nn": torch.nn, "F": torch.nn.functional, "jf": jf, "jnp": jnp} | vars(torch.optim)


def rows(heading):
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return pytest.mark.parametrize("theirs, ours", re.findall(r"^\| `(.+?)` \| `(.+?)` \|", section, re.M))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_the_code_of_both_libraries_runs_together(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```py(?:thon)?\n(.*?)```", PAGE, re.S)), {"__name__": "example"})


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@rows("Layers")
def test_layers(theirs, ours):
    is_image = bool(re.search("2d|Upsample|GroupNorm|PReLU", theirs))
    module, model = eval(theirs, NAMES).eval(), jf.Chain(eval(ours, NAMES))
    x = torch.randn((2, 4, 5, 6) if is_image else (2, 5, 4))
    moved = lambda x: (x.movedim(1, -1) if is_image else x).detach().numpy()
    y = module(x, x, x) if "attention" in theirs.lower() else module(x)
    params = jf.interop.params_from_torch(model, module.state_dict(), moved(x))
    expected = moved(y[0] if isinstance(y, tuple) else y)
    np.testing.assert_allclose(jax.jit(model)(params, moved(x)), expected, atol=1e-5, rtol=0)


@rows("Losses")
def test_losses(theirs, ours):
    tensors = {"logits": torch.randn(6, 4), "classes": torch.arange(6) % 4}
    tensors |= {name: torch.randn(6, 4).softmax(1) for name in "py"}
    value = eval(ours, NAMES | {name: tensor.numpy() for name, tensor in tensors.items()})
    assert float(value) == pytest.approx(eval(theirs, NAMES | tensors).item(), rel=1e-5)


@rows("Optimisers")
def test_optimisers(theirs, ours):
    tensor, params = torch.tensor([1.0, -2, 3], requires_grad=True), jnp.array([1.0, -2, 3])
    theirs, ours = eval(theirs, NAMES | {"params": [tensor]}), eval(ours, NAMES)
    state, update = ours.init(params), jax.jit(ours.update)
    for _ in range(10):
        tensor.grad = tensor.detach().cos()
        theirs.step()
        updates, state = update(jnp.cos(params), state, params)
        params = optax.apply_updates(params, updates)
    np.testing.assert_allclose(params, tensor.detach(), atol=2e-5, rtol=0)
