"""Other trainers' prompt formats, for `data.transform`. `trainer convert` names them. Other rows pass unchanged."""

from typing import Any

Row = dict[str, Any]


def alpaca(row: Row) -> Row | None:
    """Stanford Alpaca's prompt, as Axolotl's `type: alpaca` writes it."""
    if "instruction" not in row or "output" not in row:
        return row
    if row["output"] in (None, ""):
        return None
    given = row.get("input")
    context = ", paired with an input that provides further context" if given else ""
    parts = [
        f"Below is an instruction that describes a task{context}. "
        "Write a response that appropriately completes the request.",
        f"### Instruction:\n{row['instruction']}",
        *([f"### Input:\n{given}"] if given else []),
        "### Response:\n",
    ]
    return {"prompt": "\n\n".join(parts), "response": row["output"]}


def input_on_next_line(row: Row) -> Row:
    """One line break between an instruction and its input, as in LLaMA-Factory."""
    if "instruction" not in row or not row.get("input"):
        return row
    return row | {
        "instruction": "\n".join(str(part) for part in (row["instruction"], row["input"]) if part),
        "input": "",
    }
