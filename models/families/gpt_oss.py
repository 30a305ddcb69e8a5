"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped activation."""

from foredraft.models.families.blocks import Config, self_attention, sliding_window
from foredraft.models.families.experts import read_experts
from foredraft.models.families.llama import llama_decoder
from foredraft.models.families.rope import rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Clamp, Expert, Operation, Routing
from foredraft.models.weights.tensors import Weights


def gpt_oss(b: Builder, c: Config, w: Weights) -> None:
    rope, count = rope_table(b, c), c.num_local_experts

    def attend(layer: int, attention: Weights, x: Operation) -> Operation:
        sinks, window = attention.sinks.floats(c.num_attention_heads), sliding_window(c, layer)
        return self_attention(b, c, attention, x, c.attention_bias, rope=rope, window=window, sinks=sinks)

    def feed_forward(_layer: int, mlp: Weights, x: Operation) -> Operation:
        router, bias = mlp.router.weight.floats(count, x.width), mlp.router.bias.floats(count)
        route = b.route(x, router, Routing(c.num_experts_per_tok), bias)
        experts = _read_experts(mlp.experts, count, x.width, c.intermediate_size)
        return b.experts(x, route, experts, Clamp(c.swiglu_alpha, c.swiglu_limit))

    llama_decoder(b, c, w, attend, feed_forward)


def _read_experts(w: Weights, count: int, width: int, units: int) -> list[Expert]:
    """The experts under `w`. Their stacks are transposed, and the outputs of gate and up take turns, biases too."""
    if w.down_proj.exists():
        gates = w.gate_up_proj.stack(count, 2 * units, width, transposed=True, rows=slice(0, None, 2))
        ups = w.gate_up_proj.stack(count, 2 * units, width, transposed=True, rows=slice(1, None, 2))
        downs = w.down_proj.stack(count, width, units, transposed=True)
        experts = [Expert((gate, up), down) for gate, up, down in zip(gates, ups, downs, strict=True)]
    else:  # The reader of a quantised format has taken the stacks apart.
        experts = read_experts(w, count, width, units)
    up_biases = w.gate_up_proj_bias.floats(count, 2 * units).view(count, units, 2).mT.flatten(1)
    down_biases = w.down_proj_bias.floats(count, width)
    return [expert._replace(up_bias=up_biases[i], down_bias=down_biases[i]) for i, expert in enumerate(experts)]
