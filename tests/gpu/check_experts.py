"""Routing and experts against their definitions in torch, and each row alone against the same row in a batch."""

from functools import partial

import numpy as np
import pytest
import torch
from rig import DEVICE, NARROW, ON_CARD, assert_close, draw, noise, sized

from foredraft.decoding.batch import whole_text
from foredraft.models.backends.errors import UnsupportedError
from foredraft.models.backends.gpu.experts import ExpertWeights, mix
from foredraft.models.backends.gpu.placement import Placement
from foredraft.models.backends.gpu.routing import assign, route
from foredraft.models.backends.gpu.runner import GpuRunner
from foredraft.models.backends.torch import experts as definition
from foredraft.models.backends.torch import functions
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Clamp, Expert, Experts, Routing
from foredraft.models.runner import Shape, forward
from foredraft.models.weights.matrix import FloatMatrix
from support.quantized import FORMATS

ROUTINGS = {
    "softmax": (128, Routing(8)),
    "all of a few": (3, Routing(3, renormalize=False, scales=torch.arange(1.0, 4))),
    "sigmoid": (512, Routing(22, sigmoid=True, bias=torch.arange(512).sin())),
    "uneven groups": (60, Routing(7, sigmoid=True, groups=5, kept_groups=2)),
    "biased groups": (256, Routing(8, sigmoid=True, bias=torch.arange(256).sin() - 2, groups=8, kept_groups=4)),
}
CLAMP = Clamp(1.702, 0.9)


def counts(rows):
    return torch.tensor([rows], dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize(("experts", "routing"), ROUTINGS.values(), ids=ROUTINGS)
def test_routes_are_torchs_with_ties_and_beside_rows_that_are_not_finite(experts, routing):
    routing = Routing._make(field.to(DEVICE) if torch.is_tensor(field) else field for field in routing)
    parts = noise(2, 6, experts).round() - 1.125
    parts[:, 1], parts[0, 2], parts[0, 3, -1], parts[0, 4] = 0.0, torch.nan, torch.nan, -torch.inf
    routes, finite = route(parts, routing), [0, 1, 5]
    assert_close(routes[finite], definition.route(parts.sum(0)[finite], routing))
    assert torch.equal(route(parts[:, 5:].clone(), routing), routes[5:])
    chosen, weights = routes.chunk(2, 1)
    assert chosen.min() >= 0 and chosen.max() < experts and (chosen.diff() > 0).all()
    assert weights[2].isnan().all() and (weights[3].isnan().any() or routing.groups > 1)


def test_only_real_rows_give_experts_work():
    routes = torch.tensor([[0, 4], [2, 4], [0, 1], [3, 4]], device=DEVICE).float().repeat(1, 2)
    _, sizes, pairs = assign(routes, 5, counts(2))
    assert [own[:size] for own, size in zip(pairs.tolist(), sizes.tolist(), strict=True)] == [[0], [], [1], [], [4, 5]]


def layer(formats, count, width, units, function="silu", biased=False, dtype=NARROW):
    """`formats` are those of any gate, of up and of down. The experts repeat after five, to be drawn quickly."""

    def expert(seed):
        *up, down = formats
        ups = tuple(draw(name, units, width, dtype, 2 * seed + at) for at, name in enumerate(up))
        biases = (noise(5, len(up) * units)[seed].cpu(), noise(5, width)[seed].cpu()) if biased else ()
        return Expert(ups, draw(down, width, units, dtype, seed), *biases)

    drawn = list(map(expert, range(min(count, 5))))
    return Experts((), width, tuple(drawn[number % 5] for number in range(count)), function, len(formats) == 3)


def mixed_in_torch(x, routes, op):
    """In float32, with the weights and the units rounded as the kernels have them."""

    def place(value):
        return None if value is None else (value if torch.is_tensor(value) else value.dense()).to(DEVICE).float()

    placed = [definition.PlacedExpert(list(map(place, up)), *map(place, rest)) for up, *rest in op.experts[:5]]
    if op.function is CLAMP:
        activate = partial(definition.activate_clamped, clamp=CLAMP)
    else:
        activate = partial(functions.activate, function=functions.activation(op.function), gated=op.gated)
    return definition.mix(x.float(), routes, placed * len(op.experts), lambda raised: activate(raised).to(x.dtype))


def case(*formats, sizes=(3, 2, 70, 40), marks=(), **options):
    """`sizes` are the experts, how many a row takes, the width and the units."""
    return pytest.param(formats, sizes, options, id="-".join(map(str, (*formats, *sizes, *options))), marks=marks)


LAYERS = sized(
    [
        case("float", "float", "float"),
        case("MXFP4", "MXFP4", "MXFP4", function=CLAMP, biased=True),
        case("Q4_K", "Q5_K", "Q6_K", function=CLAMP, biased=True),
        case("GPTQ_ORDERED", "GPTQ_ORDERED", function="relu2"),
    ],
    [
        *(case(name, name, name, marks=pytest.mark.extra) for name in FORMATS if name != "MXFP4"),
        case("float", "float", "float", dtype=torch.float32),
        case("Q4_K", "Q4_K", "Q6_K", sizes=(128, 8, 2048, 768)),
        case("MXFP4", "MXFP4", "MXFP4", sizes=(32, 4, 2880, 2880), function=CLAMP, biased=True),
        # The last experts lie more than 2**31 weights into their stack.
        case("float", "float", sizes=(512, 22, 2048, 2688), function="relu2", marks=pytest.mark.gib(14)),
    ],
)


@pytest.mark.parametrize(("formats", "sizes", "options"), LAYERS)
def test_experts(formats, sizes, options):
    (count, top_k, width, units), rows = sizes, 512 if ON_CARD else 6
    op = layer(formats, count, width, units, **options)
    weights, dtype = ExpertWeights.of(op, Placement(DEVICE)), op.experts[0].down.dtype
    x, routes = noise(rows, width, dtype=dtype), definition.route(noise(rows, count), Routing(top_k))
    whole = mix(x, routes, weights, counts(rows))
    assert_close(whole.sum(0), mixed_in_torch(x, routes, op), dtype)
    for some in sized([slice(3, 4)], [slice(7, 30), slice(60, 110), slice(200, 456)]):
        assert torch.equal(mix(x[some].clone(), routes[some].clone(), weights, counts(rows)), whole[:, some])


def test_a_crowded_expert_takes_several_tiles_and_its_rows_keep_their_bits():
    op, rows = layer(["float"] * 3, 20, 24, 8), 40
    weights, x, logits = ExpertWeights.of(op, Placement(DEVICE)), noise(rows, 24, dtype=NARROW), noise(rows, 20)
    logits[:, [2, 11, 19]] += torch.tensor([9, 99, 9], device=DEVICE)  # All rows take 11, and one of the others.
    x[20] = torch.nan
    routes, others = definition.route(logits, Routing(2)), [row for row in range(38) if row != 20]
    whole = mix(x, routes, weights, counts(38))
    assert_close(whole.sum(0)[others], mixed_in_torch(x, routes, op)[others], NARROW)
    assert whole[:, 20].isnan().all()
    assert torch.equal(mix(x[37:].clone(), routes[37:].clone(), weights, counts(1))[:, 0], whole[:, 37])


def test_experts_of_unlike_formats_are_refused():
    experts = [layer([name] * 3, 1, 64, 32).experts[0] for name in ("Q4_0", "float")]
    with pytest.raises(UnsupportedError, match="experts of a layer in one format"):
        ExpertWeights.of(Experts((), 64, tuple(experts), "silu", True), Placement(DEVICE))


@pytest.mark.parametrize(("vendor", "shares_norm"), [(False, True), (False, False), (True, True)])
@pytest.mark.parametrize("nudged", ["input", "weight", "bias"])
def test_a_router_settles_a_tie_that_only_float32_sees(nudged, vendor, shares_norm):
    """Expert n gives n, whatever it reads. Were anything rounded to 16 bits, the first would win."""
    nudge = {name: torch.tensor([0, 2.0**-13 * (name == nudged)]) for name in ("input", "weight", "bias")}
    b, ones = Builder(Shape(2, 16), NARROW), FloatMatrix(torch.ones(2, 2), NARROW)
    normed = b.normalize(b.add(x := b.embed(ones), x), 1 + nudge["input"], 0.0)
    routes = b.route(normed, torch.diag(1 + nudge["weight"]), Routing(1), 1 + nudge["bias"])
    zeros = FloatMatrix(torch.zeros(2, 2), NARROW)
    experts = [Expert((ones,), zeros, None, torch.full((2,), float(number))) for number in range(2)]
    b.multiply(b.wanted(b.experts(normed if shares_norm else x, routes, experts, "silu", gated=False)), ones)
    runner = GpuRunner(b.finish(), str(DEVICE), vendor=vendor, use_graphs=False)
    runner.reserve(1)
    np.testing.assert_array_equal(forward(runner, [whole_text([1], 1)]), [[2, 2]])
