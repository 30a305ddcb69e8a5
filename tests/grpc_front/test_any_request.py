"""Whatever is sent gets an answer or INVALID_ARGUMENT, never INTERNAL."""

from collections import Counter

import grpc
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.protos import decoder_pb2 as pb

INTEGERS = st.integers(-1, 4) | st.integers(-(2**31), 2**31 - 1)
NUMBERS = st.floats(0, 1) | st.floats()
TEXT = st.text(max_size=12) | st.sampled_from(["<|end|>", "{}", "[", '{"a": NaN}', '{"a": "\\ud800"}', "\0"])


def some_of(**fields):
    """A few fields at a time, or nearly every request would be refused for the first of its faults."""
    names = st.lists(st.sampled_from(sorted(fields)), max_size=2, unique=True)
    return names.flatmap(lambda chosen: st.fixed_dictionaries({name: fields[name] for name in chosen}))


MESSAGES = st.builds(
    lambda role, rest: {"role": role} | rest,
    st.sampled_from(["user", "system", "assistant", "tool", ""]),
    some_of(
        content=TEXT,
        name=TEXT,
        tool_call_id=TEXT,
        tool_calls=st.lists(some_of(id=TEXT, name=TEXT, arguments=TEXT), max_size=2),
    ),
)
CHATS = st.fixed_dictionaries(
    {"messages": st.lists(MESSAGES, max_size=3)},
    optional={"tools": st.lists(some_of(name=TEXT, description=TEXT, parameters=TEXT), max_size=2)},
)
TEXT_INPUTS = st.fixed_dictionaries({"prompt": TEXT}) | st.fixed_dictionaries({"chat": CHATS})
INPUTS = TEXT_INPUTS | st.lists(INTEGERS, max_size=3).map(lambda ids: {"tokens": {"ids": ids}})
OPTIONS = some_of(
    sampling=some_of(
        temperature=NUMBERS,
        top_p=NUMBERS,
        top_k=INTEGERS,
        min_p=NUMBERS,
        seed=st.integers(0, 2**64 - 1),
        repetition_penalty=NUMBERS,
        presence_penalty=NUMBERS,
        frequency_penalty=NUMBERS,
        logit_bias=st.dictionaries(INTEGERS, NUMBERS, max_size=2),
    ),
    stopping=some_of(
        max_tokens=INTEGERS,
        min_tokens=INTEGERS,
        stop=st.lists(TEXT, max_size=2),
        stop_token_ids=st.lists(INTEGERS, max_size=2),
        ignore_eos=st.booleans(),
    ),
    speculation=some_of(
        mode=INTEGERS,
        max_draft_tokens=INTEGERS,
        exact=st.just({}),
        rejection=st.just({}),
        top_k=some_of(k=INTEGERS),
        margin=some_of(delta=NUMBERS),
    ),
    constraint=some_of(json_schema=TEXT, regex=st.sampled_from(["", "a+", "(", "\0"])),
    logprobs=INTEGERS,
    n=INTEGERS,
    model=TEXT,
    cache_salt=TEXT,
)
REQUESTS = st.builds(lambda input, options: pb.GenerateRequest(**input, **options).SerializeToString(), INPUTS, OPTIONS)


@st.composite
def damaged(draw, requests):
    wire = draw(requests)
    start = draw(st.integers(0, len(wire)))
    return wire[:start] + draw(st.binary(max_size=3)) + wire[start + draw(st.integers(0, 2)) :]


def outcomes(front, method, requests, examples):
    call = front.channel.unary_stream(f"/foredraft.v1.Decoder/{method}")
    seen = Counter()

    @settings(max_examples=examples)
    @given(requests)
    def send(wire):
        try:
            list(call(wire))
            seen["answered"] += 1
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error.details()
            assert error.details() and "\n" not in error.details()
            seen["refused"] += 1

    send()
    assert not front.engine.live
    return seen


def test_any_generate_request(front):
    for method in ("Generate", "GenerateStream"):
        seen = outcomes(front, method, REQUESTS, 300)
        assert min(seen["answered"], seen["refused"]) > 30


def test_any_damaged_request(front):
    seen = outcomes(front, "Generate", damaged(REQUESTS), 300)
    assert seen["answered"] and seen["refused"]


def test_any_tokenize_request(front):
    requests = TEXT_INPUTS.map(lambda input: pb.TokenizeRequest(**input).SerializeToString())
    seen = outcomes(front, "Tokenize", requests | damaged(requests), 200)
    assert seen["answered"] and seen["refused"]
