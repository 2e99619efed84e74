"""Brings a module's intermediate tensors out as outputs, so that every runtime can report them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import Tensor, nn

from engines.errors import InputError
from engines.ops.reference import Rounded

OUTPUT = "output"


def _trace(module: nn.Module, features: Tensor, wanted: Sequence[str] | None) -> dict[str, Tensor]:
    """What each innermost module returns, by its name, in the order of computing."""
    seen: dict[str, Tensor] = {}

    def keep(name: str, _module: nn.Module, _inputs: Any, result: Any) -> None:
        seen.update((key, tensor) for key, tensor in _named(name, result) if wanted is None or key in wanted)

    with ExitStack() as hooks:
        for name, inner in module.named_modules():
            if not any(inner.children()):
                hooks.enter_context(inner.register_forward_hook(partial(keep, name)))
        seen[OUTPUT] = module(features)
    return seen


def _named(name: str, result: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(result, Tensor):
        yield name, result
    elif isinstance(result, Rounded):
        yield name, result.restored()
    else:
        for field, inner in result._asdict().items():
            yield from _named(f"{name}.{field}", inner)


def tensor_shapes(module: nn.Module, features: Tensor) -> dict[str, tuple[int, ...]]:
    """Every tensor that can be marked. Costs nothing on the meta device."""
    return {name: tuple(tensor.shape) for name, tensor in _trace(module, features, None).items()}


def select(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The names that match a shell pattern, and the output."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise InputError(f"No tensor matches {pattern!r}. --list shows the names.")
    return [name for name in names if name == OUTPUT or any(fnmatchcase(name, pattern) for pattern in patterns)]


class Tapped(nn.Module):
    def __init__(self, module: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.module, self.names = module, list(names)

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        tensors = _trace(self.module, features, self.names)
        # The output is also its last module's, and a graph cannot give one tensor two names.
        return tuple(tensors[name] if name == OUTPUT else tensors[name].clone() for name in self.names)
