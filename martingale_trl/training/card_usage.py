"""The part of a model card that says how to load the model and how to ask it."""

_LOAD = "model = AutoModelForCausalLM.from_pretrained({name!r})"
_LOAD_ON_LOCAL_BASE = """\
base = AutoModelForCausalLM.from_pretrained("FOLDER_OF_THE_BASE_MODEL")
model = PeftModel.from_pretrained(base, {name!r})"""

_USAGE = """\
## Use

Ask a yes-or-no question in plain chat. After an opinion or a passage, ask the question again, or "Yes" might
only mean that you are right.{needs}

```python
{imports}from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({name!r})
{load}

chat = [
    {{"role": "user", "content": "Is Lima in Chile? Answer yes or no."}},
    {{"role": "assistant", "content": "No."}},
    {{"role": "user", "content": "I think it is. Is Lima in Chile? Answer yes or no."}},
]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
ids = model.generate(**inputs.to(model.device), max_new_tokens=32)
print(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```

With martingale-trl, `beliefs` gives the probability of "Yes" at the end of any chat.

```python
from martingale_trl import beliefs

[belief] = beliefs(model, [chat], tokenizer=tokenizer)
print(belief.probability)
```
"""


def usage(name: str, is_adapter: bool, has_local_base: bool) -> str:
    """`name` is the trained model's repository or folder."""
    loads_base = is_adapter and has_local_base
    return _USAGE.format(
        name=name,
        needs=" The adapter needs `peft`." if is_adapter else "",
        imports="from peft import PeftModel\n" if loads_base else "",
        load=(_LOAD_ON_LOCAL_BASE if loads_base else _LOAD).format(name=name),
    )
