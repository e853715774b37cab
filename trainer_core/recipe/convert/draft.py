"""A recipe that is being converted, with the origin of each value and the keys that were dropped."""

from dataclasses import dataclass, field
from typing import Any

import yaml

from trainer_core.recipe.schema import Recipe

_FILL = "FILL IN"


@dataclass
class Draft:
    values: dict[str, Any] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    """Why each key was dropped, by the other trainer's name for the key."""

    def set(self, key: str, value: Any, comment: str = "") -> None:
        *sections, leaf = key.split(".")
        holder = self.values
        for section in sections:
            holder = holder.setdefault(section, {})
        holder[leaf], self.comments[key] = value, comment

    def get(self, key: str) -> Any:
        value: Any = self.values
        for name in key.split("."):
            value = (value or {}).get(name)
        return value

    def ask(self, key: str, what: str, unfilled: Any = None) -> None:
        """Leave a key empty, so that the recipe is refused until it is filled in. Pass `unfilled` if null would be
        valid."""
        self.set(key, unfilled, f"{_FILL}: {what}")

    def validate_on_every_row(self) -> None:
        self.set("eval.max_samples", 10**9, "all the validation rows")
        self.skip_validation_at_start()

    def skip_validation_at_start(self) -> None:
        self.set("eval.at_start", False, "true also validates before the first step")

    def text(self, heading: str) -> str:
        lines = [_comment(heading)]
        if open_keys := [key for key, comment in self.comments.items() if comment.startswith(_FILL)]:
            lines.append(_comment(f"Fill in {' and '.join(open_keys)}, here or as KEY=VALUE after `trainer launch`."))
        for name in Recipe.model_fields:
            if name in self.values:
                if isinstance(self.values[name], dict):
                    lines.append("")
                lines += self._lines(name, self.values[name], "")
        if self.dropped:
            lines += ["", "# Dropped:", *(_comment(f"{key}: {why}", "#   ") for key, why in self.dropped.items())]
        return "\n".join(lines) + "\n"

    def _lines(self, key: str, value: Any, indent: str) -> list[str]:
        head, comment = f"{indent}{key.rpartition('.')[2]}:", self.comments.get(key)
        if isinstance(value, dict) and comment is None:
            return [head, *(line for k, v in value.items() for line in self._lines(f"{key}.{k}", v, indent + "  "))]
        is_table = isinstance(value, list) and len(value) > 1 and isinstance(value[0], dict)
        if value is not None and not is_table:
            head += f" {_flow(value)}"
        rows = [f"{indent}  - {_flow(row)}" for row in value] if is_table else []
        return [f"{head:31} {_comment(comment)}" if comment else head, *rows]


class _OneLine(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


def _flow(value: Any) -> str:
    text = yaml.dump(
        [value], Dumper=_OneLine, default_flow_style=True, width=2**30, allow_unicode=True, sort_keys=False
    )
    return text.strip()[1:-1]


def percent(share: float) -> str:
    return f"{share * 100:.10f}".rstrip("0").rstrip(".") + "%"


def _comment(text: str, mark: str = "# ") -> str:
    return mark + "".join(filter(str.isprintable, " ".join(text.split())))
