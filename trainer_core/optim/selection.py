"""Which optimizer updates which parameter, and what that asks of an engine."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from trainer_core.errors import Problem, UserError, refuse
from trainer_core.model.fused import Parts, fused_tensors
from trainer_core.model.groups import matching, unmatched
from trainer_core.optim.adamw_8bit import SCRATCH_PER_ELEMENT, elements_at_once
from trainer_core.optim.apart import make_apart
from trainer_core.optim.combined import NUMBER, Combined, Group, InPlace, Make, Method
from trainer_core.optim.factory import make_optimizer
from trainer_core.optim.matrices import hidden_parameters, matrices
from trainer_core.optim.muon import Muon
from trainer_core.optim.owners import ROUND_SIZE, sharing_copies
from trainer_core.optim.traits import Traits, traits_of, try_dimensions
from trainer_core.optim.whole import OnOwners
from trainer_core.plugins.backend import Layout, ParameterGroup
from trainer_core.recipe.explain import validated
from trainer_core.recipe.optimizer import GroupRule, MuonArgs, Optimizer, is_8bit, is_muon
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.values import rate_of

_MUON = Traits(
    "muon", elementwise=False, separable=True, state_per_weight=1, resumable=True, has_group_state=False, exact=True
)


@dataclass(frozen=True, eq=False)
class _Choice:
    section: Optimizer
    rule_key: str | None
    """The recipe key of the group that names this optimizer, or None for the default one."""
    make: Make | MuonArgs
    traits: Traits

    @property
    def key(self) -> str:
        return f"{self.rule_key}.optimizer" if self.rule_key else "optimizer.name"


class Optimizers:
    def __init__(self, recipe: Recipe, dtype: torch.dtype, own: Make | None) -> None:
        """Tries the recipe's own optimizer, or the task's, so that a bad one is known before the model is built."""
        self._recipe, self._dtype = recipe, dtype
        self._known: list[_Choice] = []
        section = recipe.optimizer
        self._usual = _Choice(section, None, own, traits_of(section, own)) if own else self._choice(section, None)
        self._own = own
        self._fused: dict[str, Parts] = {}
        self.groups: list[ParameterGroup] = []
        self._choices: list[_Choice] = []
        self._shapes: dict[_Choice, list[torch.Size]] = defaultdict(list)

    def assign(self, model: nn.Module, blocks: Sequence[str], heads: Sequence[str], more: Sequence[GroupRule]) -> None:
        """Assigns each trainable parameter to an optimizer and a group. `more` holds the rules that plugins add."""
        section, self._model = self._recipe.optimizer, model
        refuse(unmatched(model, [pattern for rule in section.groups for pattern in rule.match], "optimizer.groups"))
        keyed = [(rule, f"optimizer.groups.{number}") for number, rule in enumerate(section.groups)]
        keyed += [(rule, "plugins") for rule in more]
        rules = [(rule, matching(model, rule.match), self._named_by(rule, key)) for rule, key in keyed]
        fused = fused_tensors(model) if section.split_fused else {}
        every = matrices(model, fused)
        hidden = every & hidden_parameters(model, blocks, heads)
        tables = {one.weight for one in model.modules() if isinstance(one, nn.Embedding)}
        members, asked, dimensions = defaultdict(list), [], defaultdict(set)
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            ndim = parameter.ndim
            if parameter in fused:
                self._fused[name] = fused[parameter]
                ndim = 1 if fused[parameter].are_vectors else 2
            lr_scale, decay = 1.0, section.weight_decay if ndim >= 2 else 0.0
            rule, named = next(((rule, named) for rule, matched, named in rules if parameter in matched), (None, None))
            if rule is not None:
                lr_scale = lr_scale if rule.lr is None else rate_of(rule.lr, section.lr) / section.lr
                decay = decay if rule.weight_decay is None else rule.weight_decay
            choice = named or self._usual
            if isinstance(choice.make, MuonArgs) and parameter not in (every if named else hidden):
                asked.append(choice)
                choice = self._plain_adamw()
            elif parameter in tables and not named and self._is_8bit(choice):
                choice = self._plain_adamw()  # as in transformers: rare tokens make 8-bit moments unstable
            members[choice, lr_scale, decay].append(name)
            self._shapes[choice].append(parameter.shape)
            dimensions[choice].add(ndim if self._takes_parts(choice) else parameter.ndim)
        self.groups = [ParameterGroup(tuple(names), *settings) for (_, *settings), names in members.items()]
        self._choices = [choice for choice, *_ in members]
        if idle := next((choice for choice in asked if choice not in self._shapes), None):
            raise UserError(Problem("muon is for hidden matrices, and none is trainable here; use adamw", idle.key))
        for choice, counts in dimensions.items():
            if not (isinstance(choice.make, MuonArgs) or choice.traits.elementwise):
                with _under(choice.rule_key):
                    try_dimensions(choice.section, choice.make, counts)

    def _plain_adamw(self) -> _Choice:
        return self._choice(self._recipe.optimizer.model_copy(update={"name": "adamw", "args": {}}), None)

    def _is_8bit(self, choice: _Choice) -> bool:
        return is_8bit(choice.section.name) and choice.make is not self._own

    def _takes_parts(self, choice: _Choice) -> bool:
        """Whether fused tensors are split for this optimizer. One that the user made gets the model's own tensors."""
        sees_matrices = choice.traits.separable and not choice.traits.elementwise and not self._is_8bit(choice)
        return sees_matrices and choice.make is not self._own

    @property
    def differs_by_group(self) -> bool:
        return list(self._shapes) != [self._usual]

    @property
    def traits(self) -> Traits:
        """The combined traits of all the optimizers in use."""
        each = [choice.traits for choice in self._shapes]
        counts = [sum(shape.numel() for shape in shapes) for shapes in self._shapes.values()]
        state = sum(one.state_per_weight * count for one, count in zip(each, counts, strict=True)) / max(sum(counts), 1)
        return Traits(
            name=" with ".join(dict.fromkeys(one.name for one in each)),
            elementwise=all(one.elementwise for one in each),
            separable=all(one.separable for one in each),
            state_per_weight=state,
            resumable=all(one.resumable for one in each),
            has_group_state=any(one.has_group_state for one in each),
            exact=all(one.exact for one in each),
        )

    def needs(self) -> dict[str, str]:
        """Returns the keys of `Backend.limits` that would rule these optimizers out, each with the recipe key to
        blame."""
        needs = {}
        for choice in self._shapes:
            if not choice.traits.elementwise:
                needs["whole_tensor_optimizers"] = choice.key
            if not choice.traits.separable:
                needs["coupled_optimizers"] = choice.key
        return needs

    def against_exactness(self) -> Iterator[Problem]:
        for choice in self._shapes:
            if not choice.traits.exact:
                reason = "how a tensor is sharded" if choice.traits.separable else "other tensors or on random numbers"
                yield Problem(f"its update depends on {reason}, so it cannot be exact; use adamw or muon", choice.key)

    def describe(self) -> str:
        return ", ".join(
            f"{choice.section.name} for {sum(shape.numel() for shape in shapes):,} weights"
            for choice, shapes in self._shapes.items()
        )

    def scratch_bytes(self, layout: Layout, copies: int) -> float:
        """Returns the bytes that a rank needs for whole tensors in an update, when `copies` ranks hold each weight."""
        peak, ranks, is_exact = 0.0, layout.ranks, self._recipe.train.exact
        is_replicated = copies == ranks > 1 and not is_exact
        for choice, shapes in self._shapes.items():
            muon = choice.make if isinstance(choice.make, MuonArgs) else None
            is_8bit_here = self._is_8bit(choice)
            if not (muon or is_8bit_here) and (
                is_replicated or choice.traits.elementwise or not choice.traits.separable
            ):
                continue
            largest = max((shape[-2:] if muon else shape).numel() for shape in shapes)
            taken = max(largest, min(ROUND_SIZE, sum(shape.numel() for shape in shapes) / ranks))
            # An owner's tensors, what it sends, and what it receives; and then the work on the largest.
            buffers = taken * (1 + 2 * sharing_copies(copies) * (ranks > 1))
            if muon:
                peak = max(peak, self._iterating_in(muon).itemsize * (buffers + 4 * largest))
            elif is_8bit_here:
                gathered = 0 if copies == ranks and not is_exact else 4 * (buffers + taken)
                peak = max(peak, gathered + SCRATCH_PER_ELEMENT * min(largest, elements_at_once(layout.device)))
            else:
                peak = max(peak, 4 * (buffers + taken + largest * (2 + choice.traits.state_per_weight)))
        return peak

    def make(self, groups: list[Group], cut: bool = False) -> torch.optim.Optimizer:
        """Builds the torch optimizer for an engine's groups. `cut` means that the tensors are shards of the
        parameters."""
        name_of: dict[torch.Tensor, str] = {parameter: name for name, parameter in self._model.named_parameters()}
        for given, group in zip(groups, self.groups, strict=True):
            if not cut and len(given["params"]) == len(group.names):  # they may be an engine's copies
                name_of = dict(zip(given["params"], group.names, strict=True)) | name_of
        by_choice: dict[_Choice, list[Group]] = defaultdict(list)
        for number, (choice, given) in enumerate(zip(self._choices, groups, strict=True)):
            by_choice[choice].append(given | {NUMBER: number})
        methods: list[Method] = []
        for choice, own in by_choice.items():
            if isinstance(choice.make, MuonArgs):
                methods.append(Muon(own, choice.make, self._iterating_in(choice.make), self._fused, name_of))
                continue
            make = partial(make_apart, choice.make, self._fused) if self._takes_parts(choice) else choice.make
            if cut and not choice.traits.elementwise:
                methods.append(OnOwners(own, make, choice.traits.has_group_state, self._recipe.train.exact))
            else:
                if not choice.traits.elementwise and all(p in name_of for group in own for p in group["params"]):
                    own = [group | {"param_names": [name_of[p] for p in group["params"]]} for group in own]
                methods.append(InPlace(make(own)))
        if len(methods) == 1 and isinstance(methods[0], InPlace):
            return methods[0].optimizer
        return Combined(methods, [group.names for group in self.groups])

    def _iterating_in(self, args: MuonArgs) -> torch.dtype:
        in_full = self._dtype == torch.float32 if args.precision == "auto" else args.precision == "fp32"
        return torch.float32 if in_full else torch.bfloat16

    def _named_by(self, rule: GroupRule, key: str) -> _Choice | None:
        if rule.optimizer is None:
            return None
        # As the recipe's own keys, which is how an exact run's AdamW takes them.
        is_adam = rule.optimizer.lower() in ("adam", "adamw", "adamw_8bit")
        lifted = {name: rule.args[name] for name in ("betas", "eps") if is_adam and name in rule.args}
        args = {name: value for name, value in rule.args.items() if name not in lifted}
        values = self._recipe.optimizer.model_dump() | lifted | {"name": rule.optimizer, "args": args}
        return self._choice(validated(Optimizer, values, f"{key}.args"), key)

    def _choice(self, section: Optimizer, rule_key: str | None) -> _Choice:
        if found := next((choice for choice in self._known if choice.section == section), None):
            return found
        with _under(rule_key):
            if is_muon(section.name):
                found = _Choice(section, rule_key, validated(MuonArgs, section.args, "optimizer.args"), _MUON)
            else:
                make = partial(make_optimizer, section, exact=self._recipe.train.exact)
                found = _Choice(section, rule_key, make, traits_of(section, make, in_group=rule_key is not None))
        self._known.append(found)
        return found


@contextmanager
def _under(rule_key: str | None) -> Iterator[None]:
    """Reports what is wrong with a group's optimizer against that group."""
    try:
        yield
    except UserError as error:
        if rule_key is None:
            raise
        keys = [(problem.key or "").removeprefix("optimizer.") for problem in error.problems]
        moved = (f"{rule_key}.{'optimizer' if key == 'name' else key}" for key in keys)
        raise UserError(*(replace(one, key=key) for one, key in zip(error.problems, moved, strict=True))) from None
