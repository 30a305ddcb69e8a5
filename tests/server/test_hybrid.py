"""One more server, which also speaks TLS and has tenants."""

import ssl
import urllib.error
import urllib.request

import pytest

from foredraft import client
from foredraft.cli.main import main
from support.certificates import self_signed
from support.served_families import check_family


def test_a_hybrid_with_experts_drafts_for_itself_and_changes_no_token_over_tls(tmp_path, monkeypatch):
    certificate, stranger = self_signed(tmp_path), self_signed(tmp_path, "stranger")
    (keys := tmp_path / "keys.yaml").write_text("guest: {key: g}")

    def check_ports(server):
        def status_of(url, key="g"):
            request = urllib.request.Request(f"{url}/v1/models", headers={"Authorization": f"Bearer {key}"})
            with urllib.request.urlopen(request, context=ssl.create_default_context(cafile=certificate[0])) as response:
                return response.status

        assert f"gRPC on {server.grpc_address}, HTTP on {server.http_url}/v1" in server.output
        assert status_of(server.http_url) == 200
        with pytest.raises(OSError):
            status_of(server.http_url.replace("https", "http"))
        for address, ca_file, cause in [
            (server.grpc_address, stranger.chain_file, "its certificate is not trusted"),
            (server.grpc_address.removeprefix("tls://"), None, "tls://"),
        ]:
            with client.Client(address, ca_file=ca_file) as wrong, pytest.raises(client.UnavailableError, match=cause):
                wrong.info()

        monkeypatch.setenv("SSL_CERT_FILE", certificate.chain_file)
        monkeypatch.setenv("FOREDRAFT_API_KEY", "g")
        generate = ["generate", "the", "--max-tokens", "2", "--server", server.grpc_address]
        assert main(generate) == 0
        keys.write_text("{}")
        assert main(generate) == 1
        with pytest.raises(urllib.error.HTTPError, match="401"):
            status_of(server.http_url)

    options = {"flags": ("--api-keys-file", keys), "certificate": certificate, "api_key": "ours", "then": check_ports}
    _, drafted = check_family("qwen3_5_moe_text", tmp_path, drafter_is_perfect=True, **options)
    assert drafted > 0.4
