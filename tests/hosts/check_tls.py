"""The recipe of docs/tls.md for a cluster: TLS on both fronts, and between Ray's own processes."""

import json
import socket
import ssl
import urllib.request

import pytest

from foredraft.client import Client
from support.certificates import self_signed
from support.hosts import Hosts
from support.network import ADDRESSES
from support.streams import Stream

pytestmark = pytest.mark.timeout(900)


def test_both_fronts_and_rays_own_ports_speak_tls(pair):
    chain, key = self_signed(pair.folder, addresses=ADDRESSES.values())
    environment = {
        "FOREDRAFT_TLS_CERT_FILE": chain,
        "FOREDRAFT_TLS_KEY_FILE": key,
        "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "foredraft.cluster.ray_internals.secure_proxy",
        "RAY_USE_TLS": "1",
        "RAY_TLS_CA_CERT": chain,
        "RAY_TLS_SERVER_CERT": chain,
        "RAY_TLS_SERVER_KEY": key,
    }
    settings = {"target": pair.target, "drafter": "ngram", "device": "cpu", "target_threads": 1}
    application = {"name": "foredraft", "import_path": "foredraft.cluster.app:build", "args": settings}
    trusting = ssl.create_default_context(cafile=chain)
    with Hosts(shared=[pair.folder], environment=environment) as hosts:
        hosts.add_node("target", cpus=1)
        hosts.deploy({"applications": [application], "http_options": {"ssl_certfile": chain, "ssl_keyfile": key}})
        hosts.wait_until_running()
        head = ADDRESSES["head"]  # Its proxy has to cross the network to reach the replica.

        with Client(f"tls://{head}:{hosts.grpc_port}", api_key="", ca_file=chain) as client:
            Stream(client, seed=0, max_tokens=40).check_against(pair.reference)
        body = {"prompt": "x", "max_tokens": 8, "temperature": 0}
        url = f"https://{head}:{hosts.http_port}/v1/completions"
        with urllib.request.urlopen(url, json.dumps(body).encode(), timeout=60, context=trusting) as response:
            text = json.load(response)["choices"][0]["text"]
        assert text == pair.reference.generate("x", max_tokens=8, temperature=0).text

        trusting.load_cert_chain(chain, key)  # Ray asks its callers for a certificate.
        trusting.set_alpn_protocols(["h2"])
        with trusting.wrap_socket(socket.create_connection((head, 6379), 30), server_hostname=head) as to_ray:
            assert to_ray.selected_alpn_protocol() == "h2"
