"""Emulates the AVX-512 kernels on AVX2, compares them with the pins, and resumes a stream that they began.

    python -m support.wide_registers

The tiles have AVX-512's 16 lanes and 8 rows, which LLVM splits over AVX2's registers, and plain code stands in for
`vpdpbusd`. No AVX-512 instruction runs. The kernels are compiled once for a process, so the emulation has its own.
"""

import os
import platform
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

ASKED = {"seed": 5, "temperature": 0.9, "max_tokens": 400, "ignore_eos": True}
CUT_AFTER = 150


def emulate():
    from foredraft.models.backends.cpu import machine

    machine.INSTRUCTION_SET, machine.HAS_BFLOAT16_DOTS = "avx512", False
    from foredraft.models.backends.cpu import tile
    from foredraft.models.backends.cpu.quantized import dots, native
    from support.emulating import Emulating

    tile.VectorBuilder = native.VectorBuilder = Emulating
    native.best_dots = lambda features: dots.Avx512Vnni


def compare():
    from support import every_cpu

    return every_cpu.compare()


def stream(case, begun=()):
    """The kernels' name, and the messages of a gRPC stream that goes on after the serialised messages `begun`."""
    from foredraft.client.request import generate_request
    from foredraft.protos import decoder_pb2 as pb
    from foredraft.protos.decoder_pb2_grpc import DecoderStub
    from support import every_cpu, vocabularies
    from support.local_engine import InProcessEngine, local_service
    from support.scripted_front import front_of

    target, request = every_cpu.load(case), generate_request("the", ASKED)
    for message in map(pb.GenerateResponse.FromString, begun):
        if message.fingerprint:
            request.resume.fingerprint, request.resume.request_digest = message.fingerprint, message.request_digest
            request.resume.choices.add()
        request.resume.choices[0].token_ids.extend(message.token_ids)
        request.resume.choices[0].origins.extend(message.origins)
    service = local_service(vocabularies.byte_level(), InProcessEngine(target.runner, target.fingerprint))
    with front_of(service) as front:
        messages = DecoderStub(front.channel).GenerateStream(request)
        return target.runner.kernels, [message.SerializeToString() for message in messages]


def token_ids(messages):
    from foredraft.protos import decoder_pb2 as pb

    return [token for message in messages for token in pb.GenerateResponse.FromString(message).token_ids]


def resumes(case, emulation):
    there, whole = emulation.submit(stream, case).result()
    begun = next(whole[:count] for count in range(len(whole)) if len(token_ids(whole[:count])) >= CUT_AFTER)
    here, rest = stream(case, begun)
    is_same = token_ids(begun + rest) == token_ids(whole)
    cut = f"cut on {there} after {len(token_ids(begun))} of {len(token_ids(whole))} tokens"
    print(f"{case}: {cut}, resumed on {here}: {'equal' if is_same else 'DIFFERENT'}", flush=True)
    return is_same


def main():
    from support import every_cpu  # Before the variable is set, so that this process keeps the usual cache.

    if platform.machine() != "x86_64":
        sys.exit("the emulation of AVX-512 needs an x86 CPU")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NUMBA_CACHE_DIR"] = cache
        with ProcessPoolExecutor(1, get_context("spawn"), emulate) as emulation:
            passed = [emulation.submit(compare).result(), *(resumes(case, emulation) for case in every_cpu.CASES)]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
