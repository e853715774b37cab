"""Choosing parameters by name, and freezing them."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from trainer_core.errors import Problem, UserError, nearest, refuse


def matching(model: nn.Module, patterns: Sequence[str]) -> set[nn.Parameter]:
    """Returns the parameters that match a pattern, which is a glob over any consecutive dotted parts of a name.

    Examples are `embed_tokens`, `layers.0`, `*.bias` and `*norm*`.
    """
    return {
        parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if any(fnmatchcase(f"..{name}.", f"*.{pattern.strip('.')}.*") for pattern in patterns)
    }


def unmatched(model: nn.Module, patterns: Sequence[str], key: str) -> Iterator[Problem]:
    names = [name for name, _ in model.named_parameters()]
    for pattern in patterns:
        if not matching(model, [pattern]):
            guess = nearest(pattern, {*names, *(part for name in names for part in name.split("."))})
            fix = f"did you mean {guess}?" if guess else f"names look like {names[0]} and {names[len(names) // 2]}"
            yield Problem(f"{pattern} matches no parameter; {fix}", key)


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    refuse(unmatched(model, patterns, "model.freeze"))
    for parameter in matching(model, patterns):
        parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(Problem("every parameter is frozen; leave some to train", "model.freeze"))
