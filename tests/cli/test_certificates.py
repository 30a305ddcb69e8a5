from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from foredraft import client
from foredraft.client.clients import _trusting
from foredraft.cluster import ray_internals
from foredraft.cluster.tls import CERTIFICATE_VARIABLE, KEY_VARIABLE, Certificate
from foredraft.decoding.errors import StartupError
from support.certificates import self_signed


def test_wrong_files_are_named_with_their_fault(tmp_path):
    ours, other = self_signed(tmp_path), self_signed(tmp_path, "other")
    weak = self_signed(tmp_path, "weak", key=rsa.generate_private_key(65537, 1024))
    ours.context()
    for files, cause in [
        ((ours.chain_file, other.key_file), "other.key is not the key of"),
        ((ours.chain_file, weak.key_file), "weak.key is not the key of"),
        (weak, "weak.crt has too weak a key"),
        ((ours.key_file, ours.chain_file), "server.key holds no PEM certificate"),
        ((ours.chain_file, ours.chain_file), "server.crt holds no PEM key"),
        ((ours.chain_file, str(tmp_path)), "cannot read"),
        (self_signed(tmp_path, "old", days=-1), "expired on"),
        (self_signed(tmp_path, "locked", password=b"x"), "needs a password"),
    ]:
        with pytest.raises(StartupError, match=cause):
            Certificate(*files).context()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tls-cert-file", "a"], "tls_key_file is not"),
        (["--tls-cert-file", "a", "--tls-key-file", "b"], "cannot read"),
        (["--tls-cert-file", "a", "--tls-key-file", "b", "--address", "auto"], "cannot be set on a cluster"),
    ],
)
def test_a_server_refuses_before_it_starts(foredraft, flags, cause):
    run = foredraft("serve", "--target", "/no/model", *flags)
    assert run.status
    assert cause in run.err


def test_a_client_does_not_fall_back_to_plaintext(tmp_path):
    with pytest.raises(client.ClientError, match="needs an address that begins with tls://"):
        client.Client("127.0.0.1:1", ca_file="ca.pem")
    with pytest.raises(client.ClientError, match="cannot read"):
        client.Client("tls://127.0.0.1:1", ca_file=tmp_path / "missing")


def test_files_as_windows_saves_them_serve_grpc(tmp_path, monkeypatch):
    certificate = self_signed(tmp_path)
    for variable, file in zip((CERTIFICATE_VARIABLE, KEY_VARIABLE), map(Path, certificate), strict=True):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
        monkeypatch.setenv(variable, str(file))
    certificate.context()
    server = grpc.server(ThreadPoolExecutor(1))
    port = ray_internals._listen(server, "127.0.0.1:0")
    server.start()
    try:
        credentials = _trusting(certificate.chain_file)
        with grpc.secure_channel(f"127.0.0.1:{port}", credentials) as channel, pytest.raises(grpc.RpcError) as answer:
            channel.unary_unary("/no.Service/Call")(b"", timeout=30)
        assert answer.value.code() == grpc.StatusCode.UNIMPLEMENTED  # Which only a server that was reached can say.
    finally:
        server.stop(None)
