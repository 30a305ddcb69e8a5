"""Driving a chat's plan without a model: what it reads from a reply, and whether its grammar allows one."""

import copy
import json
from itertools import pairwise

from llguidance import LLMatcher, LLTokenizer

from foredraft.cluster.api.reply_plan import ReplyPlan, rendering_of
from foredraft.text.grammars.matchers import Matcher
from foredraft.text.grammars.trial import PARSER_LIMITS
from foredraft.text.replies.parts import Message
from foredraft.text.tokenizer import Tokenizer
from support import tiny


def tokenizer_with(template, special=(), added=()):
    """The tiny tokenizer with another template and more tokens. Its EOS is no format's marker."""
    pretrained = copy.deepcopy(tiny.tokenizer())
    pretrained.add_tokens(list(special), special_tokens=True)
    pretrained.add_tokens(list(added))
    pretrained.add_special_tokens({"eos_token": "<|eos|>"})
    pretrained.chat_template = template
    return Tokenizer("tiny", pretrained, {}, {})


def plan_of(tokenizer, chat, constraint=None):
    tools = [tool.definition for tool in chat.tools]
    prompt = tokenizer.encode_chat(chat.messages, tools, how=rendering_of(chat, tokenizer))
    return ReplyPlan(chat, constraint, tuple(prompt), tokenizer)


def read(reader, pieces):
    """The reasoning, the content and the calls, of which an incomplete one has its arguments as text."""
    message = Message.of([*(part for piece in pieces for part in reader.feed(piece)), *reader.finish()])
    calls = [(call.name, json.loads(call.arguments) if call.complete else call.arguments) for call in message.calls]
    return message.reasoning, message.content, calls


def read_at_every_cut(new_reader, marked):
    """What `read` gives, which must not depend on the cuts. The two halves of a mark are never cut apart."""
    cuts = [at for at in range(len(marked) + 1) if not "\udc00" <= marked[at : at + 1] <= "\udfff"]
    whole = read(new_reader(), [marked])
    assert read(new_reader(), [marked[start:end] for start, end in pairwise(cuts)]) == whole
    for cut in cuts:
        assert read(new_reader(), [marked[:cut], marked[cut:]]) == whole, cut
    return whole


def matcher_for(tokenizer, grammar):
    vocabulary = LLTokenizer(tokenizer.to_json(), n_vocab=tokenizer.size, eos_token=sorted(tokenizer.eos_ids))
    return Matcher(LLMatcher(vocabulary, grammar, log_level=0, limits=PARSER_LIMITS), vocabulary, tokenizer.size)


def allows(tokenizer, matcher, text):
    """Whether the grammar takes `text` and may end there."""
    matcher = matcher.fresh()
    for token in tokenizer.encode_output(text):
        matcher.advance(token)
    return bool(matcher.allowed(())[min(tokenizer.eos_ids)])
