"""The OpenAI Agents SDK and pydantic-ai, with their default settings.

Those set neither a temperature nor a seed, so a small model's run can go wrong with no fault of the server's. Each task
is therefore tried several times, and half must be right. An HTTP error fails the check at once.
"""

import agents
import pydantic
import pydantic_ai
import pytest
from serving import calling

pytestmark = calling

TRIES = 10
QUESTION = "When is high tide in Brest?"
HIGH_TIDE = "06:42"


class Tide(pydantic.BaseModel):
    port: str
    high_tide: str


def get_tide(port: str) -> str:
    """Get the time of high tide in a port.

    Args:
        port: The name of the port.
    """
    return HIGH_TIDE if "brest" in port.lower() else "unknown port"


def has_time(text):
    """The model can know the time only from the tool."""
    return HIGH_TIDE.lstrip("0") in text


@pytest.fixture
def repeat(record_property):
    def run(attempt):
        right = sum(bool(attempt()) for _ in range(TRIES))
        record_property("right", f"{right} of {TRIES}")
        assert right >= TRIES / 2

    return run


@pytest.fixture(params=["responses", "chat_completions"])
def sdk_agent(request, server):
    agents.set_default_openai_api(request.param)
    # The SDK takes what comes before a slash for a provider's name, and the server knows the last part too.
    return lambda name, **options: agents.Agent(name, model=server.model.split("/")[-1], **options)


def sdk_run(agent):
    """The result, or None if the model used up its turns."""
    try:
        result = agents.Runner.run_sync(agent, QUESTION)
    except agents.MaxTurnsExceeded:
        return None
    print([item.to_input_item() for item in result.new_items])
    return result


def test_sdk_tool_loop(sdk_agent, repeat):
    agent = sdk_agent("Tides", tools=[agents.function_tool(get_tide)])
    repeat(lambda: (result := sdk_run(agent)) and has_time(result.final_output))


def test_sdk_hand_off(sdk_agent, repeat):
    # Any answer of this agent's counts: granite takes the hand-off's result for its tool's, and makes no second call.
    tides = sdk_agent("tides", handoff_description="Knows when high tide is.")
    billing = sdk_agent("billing", handoff_description="Knows about invoices.")
    desk = sdk_agent("desk", instructions="Hand the question off to the right agent.", handoffs=[billing, tides])
    repeat(lambda: (result := sdk_run(desk)) and result.last_agent is tides and result.final_output)


def test_sdk_typed_output_with_tools(sdk_agent, repeat):
    agent = sdk_agent("Tides", tools=[agents.function_tool(get_tide)], output_type=Tide)
    repeat(lambda: (result := sdk_run(agent)) and has_time(result.final_output.high_tide))


@pytest.fixture(params=["openai", "openai-chat", "anthropic"])
def pydantic_model(request, server):
    return f"{request.param}:{server.model}"


def pydantic_run(agent):
    """The output, or None if the model used up its retries."""
    with pydantic_ai.capture_run_messages() as messages:
        try:
            return agent.run_sync(QUESTION).output
        except (pydantic_ai.UnexpectedModelBehavior, pydantic_ai.UsageLimitExceeded):
            return None
        finally:
            print([part for message in messages for part in message.parts])


def test_pydantic_tool_loop(pydantic_model, repeat):
    agent = pydantic_ai.Agent(pydantic_model, tools=[get_tide])
    repeat(lambda: has_time(pydantic_run(agent) or ""))


def test_pydantic_hand_off(pydantic_model, repeat):
    tides = pydantic_ai.Agent(pydantic_model, tools=[get_tide])

    async def transfer_to_tides(context: pydantic_ai.RunContext) -> str:
        """Hand off to the agent that knows when high tide is."""
        return (await tides.run(context.prompt)).output

    desk = pydantic_ai.Agent(pydantic_model, output_type=transfer_to_tides)
    repeat(lambda: has_time(pydantic_run(desk) or ""))


def test_pydantic_typed_output_with_tools(pydantic_model, repeat):
    agent = pydantic_ai.Agent(pydantic_model, tools=[get_tide], output_type=Tide)
    repeat(lambda: (tide := pydantic_run(agent)) and has_time(tide.high_tide))
