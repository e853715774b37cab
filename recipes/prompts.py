"""Other trainers' prompt formats, for `data.transform`. `trainer convert` names them. Other rows pass unchanged."""

from typing import Any

from trainer_core.api import Framed

Row = dict[str, Any]
_PREAMBLE = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
    "\n\n### Instruction:\n"
)
_RESPONSE = "\n\n### Response:\n"


def alpaca(row: Row) -> Row | None:
    """Stanford Alpaca's prompt, as Axolotl's `type: alpaca` writes it."""
    if "instruction" not in row or "output" not in row:
        return row
    if row["output"] in (None, ""):
        return None
    parts = [_PREAMBLE.format(""), str(row["instruction"]), _RESPONSE]
    template = "".join([parts[0], "{prompt}", _RESPONSE])
    if row.get("input"):
        preamble = _PREAMBLE.format(", paired with an input that provides further context")
        parts = [preamble, parts[1], "\n\n### Input:\n", str(row["input"]), _RESPONSE]
    return {"prompt": Framed(parts, template), "response": row["output"]}


def input_on_next_line(row: Row) -> Row:
    """One line break between an instruction and its input, as in LLaMA-Factory."""
    if "instruction" not in row or not row.get("input"):
        return row
    return row | {
        "instruction": "\n".join(str(part) for part in (row["instruction"], row["input"]) if part),
        "input": "",
    }
