"""GPT-2: learned positions, layer norms, an MLP with no gate, and matrices that are stored transposed."""

from foredraft.models.families.blocks import Config, embedding_and_head
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Heads, Operation
from foredraft.models.weights.tensors import Weights


def gpt2(b: Builder, c: Config, w: Weights) -> None:
    def project(x: Operation, module: Weights, outputs: int) -> Operation:
        return b.linear(x, (module, outputs), bias=True, transposed=True)

    embedding, head = embedding_and_head(c, w.wte, w.lm_head)
    heads, positions = Heads.of(c), w.wpe.weight.matrix(c.n_positions, c.n_embd)
    x = b.add(b.embed(embedding), b.embed(positions, by_position=True))
    for index, layer in enumerate(w.h.numbered(c.n_layer)):
        scale = heads.size**-0.5 if c.scale_attn_weights else 1.0
        if c.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        qkv = project(b.layer_norm(x, layer.ln_1, c.layer_norm_epsilon), layer.attn.c_attn, 3 * x.width)
        x = b.add(x, project(b.attention(qkv, heads, rope=None, scale=scale), layer.attn.c_proj, x.width))
        raised = project(b.layer_norm(x, layer.ln_2, c.layer_norm_epsilon), layer.mlp.c_fc, c.n_inner or 4 * x.width)
        x = b.add(x, project(b.activate(raised, c.activation_function), layer.mlp.c_proj, x.width))
        b.mark(x)
    b.multiply(b.wanted(b.layer_norm(x, w.ln_f, c.layer_norm_epsilon)), head)
