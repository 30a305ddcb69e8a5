"""Small tokenizers of both families, and chat templates in the styles of tool calling that models use."""

import copy
from functools import cache

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from foredraft.text.tokenizer import Tokenizer
from support import tiny


def tool_template(call):
    """`call` is the Jinja that writes `f`, a called function."""
    return (
        "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )


TAGGED_TOOLS = tool_template("<tool_call>\n{{ f | tojson }}\n</tool_call>")
BARE_TOOLS = tool_template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
# A plain chat gets the same prompt as from the tiny template.
THINKING_TOOLS = (
    "{% if dated %}{{ strftime_now('%F') }}{% endif %}"
    + TAGGED_TOOLS.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    + "{% if enable_thinking is defined %}<think>{% if not enable_thinking %}</think>{% endif %}{% endif %}"
)


def byte_level(template=tiny.CHAT_TEMPLATE, config=None, generation=None):
    pretrained = copy.deepcopy(tiny.tokenizer())
    pretrained.chat_template = template
    return Tokenizer("tiny", pretrained, config or {}, generation or {})


@cache
def pretrained_sentencepiece():
    """Like Llama 2's: it adds a BOS, marks words with a leading space and falls back to bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcé", "▁a", "▁b", "▁ab"]
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b")]
    core = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    template = "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def sentencepiece():
    return Tokenizer("pieces", pretrained_sentencepiece(), {}, {})
