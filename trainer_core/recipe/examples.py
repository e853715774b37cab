"""The keys of the recipe's `data` section that are for tasks with separate examples."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from trainer_core.recipe.functions import FunctionName
from trainer_core.recipe.options import FreeKeys, Options
from trainer_core.recipe.values import Count, Text


def _with_a_place_for_the_prompt(template: str) -> str:
    if template != "chat" and "{" not in template:
        raise ValueError('has no place for the prompt; write `chat`, or text such as "Q: {prompt}\\nA: "')
    return template


PromptTemplate = Annotated[Text, AfterValidator(_with_a_place_for_the_prompt)]


class ExampleKeys(Options):
    pack: Literal["auto"] | bool = "auto"
    """`sft`: several examples to a row, each blind to the others. Where the model cannot keep them apart, `auto`
    batches single examples by length. Pretraining rows are always full."""
    too_long: Literal["truncate", "drop"] | None = None
    """What becomes of an example over `seq_len` or either limit below. If it is not set, examples are truncated,
    and a `seq_len` that is too short for over 5% of a source's rows is refused."""
    max_prompt_len: Annotated[Count, Field(ge=2)] | None = None
    """The most tokens before an example's first label. A longer prompt loses its beginning."""
    max_answer_len: Count | None = None
    """The most tokens from an example's first label on. A longer answer loses its end."""
    prompt_template: PromptTemplate | None = None
    """Text around a prompt, in which `{prompt}` and the row's columns are filled in; or `chat`, which makes the prompt
    a user's message. By default a prompt and its response are joined as written."""
    train_on_prompt: bool = False
    """`sft`: the loss falls on the whole example, and not only on its answers."""
    template_args: FreeKeys = {}
    """Arguments of the chat template, as in `{enable_thinking: true}`. A row's `chat_template_kwargs` override them."""
    transform: FunctionName | None = None
    """`file.py:function`. It is given each row as a dict, and returns a row, a list of rows, or None to drop it."""
