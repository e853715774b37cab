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
    """In `sft`, pack several examples into one sequence, without attention between them. If the model cannot keep them
    apart, `auto` batches single examples by length instead. Pretraining sequences are always full."""
    too_long: Literal["truncate", "drop"] | None = None
    """Whether to `truncate` or `drop` an example that exceeds `seq_len`, `max_prompt_len` or `max_answer_len`. If this
    is not set, examples are truncated, but a `seq_len` that is too short for over 5% of a source's rows is refused."""
    max_prompt_len: Annotated[Count, Field(ge=2)] | None = None
    """The maximum number of tokens in a prompt, which is everything before an example's first label. Truncation removes
    the beginning of a longer prompt."""
    max_answer_len: Count | None = None
    """The maximum number of tokens in an answer, which is everything from an example's first label on. Truncation
    removes the end of a longer answer."""
    prompt_template: PromptTemplate | None = None
    """A template for the prompt, in which `{prompt}` and the row's other columns are filled in. The value `chat` makes
    the prompt a user's message in the chat template. By default a prompt and its response are joined as written, unless
    the starting model records [another format](examples.md#the-trained-format)."""
    train_on_prompt: bool = False
    """In `sft`, compute the loss on the whole example, and not only on its answers."""
    template_args: FreeKeys = {}
    """Arguments to pass to the chat template, as in `{enable_thinking: true}`. A row's `chat_template_kwargs` override
    them."""
    image_dir: Text | None = None
    """The folder that the rows' [image paths](../guides/images.md) are relative to. The default is the folder of the
    data file."""
    transform: FunctionName | None = None
    """A function that rewrites each row, written as `file.py:function`. It is given the row as a dict, and returns a
    row, a list of rows, or None to drop the row."""
