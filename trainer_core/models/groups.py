"""Choosing parameters by name: which are frozen, and each one's rate and decay."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from trainer_core.errors import Problem, UserError, nearest, refuse
from trainer_core.interfaces.backend import ParameterGroup
from trainer_core.recipe.schema import GroupRule, Optimizer
from trainer_core.recipe.values import rate_of


def matching(model: nn.Module, patterns: Sequence[str]) -> set[nn.Parameter]:
    """A pattern is a glob over any run of a name's dotted parts: `embed_tokens`, `layers.0`, `*.bias`, `*norm*`."""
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


def parameter_groups(model: nn.Module, optimizer: Optimizer, more_rules: Sequence[GroupRule]) -> list[ParameterGroup]:
    refuse(unmatched(model, [pattern for rule in optimizer.groups for pattern in rule.match], "optimizer.groups"))
    rules = [(rule, matching(model, rule.match)) for rule in (*optimizer.groups, *more_rules)]
    members = defaultdict(list)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        lr_scale, decay = 1.0, optimizer.weight_decay if parameter.ndim >= 2 else 0.0
        if rule := next((rule for rule, matched in rules if parameter in matched), None):
            lr_scale = lr_scale if rule.lr is None else rate_of(rule.lr, optimizer.lr) / optimizer.lr
            decay = decay if rule.weight_decay is None else rule.weight_decay
        members[lr_scale, decay].append(name)
    return [ParameterGroup(tuple(names), *settings) for settings, names in members.items()]
