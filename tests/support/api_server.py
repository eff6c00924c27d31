"""Kubernetes' API server and its etcd, on loopback. It has no nodes, so no pod runs."""

import contextlib
import json
import secrets
import ssl

import httpx

from harness.processes import Process, eventually, free_port
from tests.support.certificates import Authority
from tests.support.tools import run, tool


class ApiServer(contextlib.ExitStack):
    def start(self, folder):
        self._folder, files, token = folder, Authority(folder / "tls"), secrets.token_hex()
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        port = free_port()
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        self._start(
            "etcd",
            data_dir=folder / "etcd",
            unsafe_no_fsync="true",
            listen_client_urls=store,
            advertise_client_urls=store,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
        )
        server = self._start(
            "kube-apiserver",
            etcd_servers=store,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            endpoint_reconciler_type="none",
            tls_cert_file=files.cert,
            tls_private_key_file=files.key,
            token_auth_file=folder / "tokens",
            service_account_issuer="tests",
            service_account_key_file=files.key,
            service_account_signing_key_file=files.key,
            allow_privileged="true",
            service_cluster_ip_range="10.78.0.0/16",
            # No controller is here to make the accounts that it looks for.
            disable_admission_plugins="ServiceAccount",
        )
        url = f"https://127.0.0.1:{port}"
        config = {
            "clusters": [
                {"name": "own", "cluster": {"server": url, "certificate-authority": files.ca}}
            ],
            "users": [{"name": "own", "user": {"token": token}}],
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
            "current-context": "own",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        self.http = self.enter_context(
            httpx.Client(
                base_url=url,
                headers={"authorization": f"Bearer {token}"},
                verify=ssl.create_default_context(cafile=files.ca),
                timeout=60,
                trust_env=False,
            )
        )
        server.wait_until(self._is_ready, 180)
        return self

    def call(self, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"content-type": f"application/{kind}"}
        response = self.http.request(method, path, json=body, headers=headers)
        assert response.is_success, response.text
        return response.json()

    def define(self, *definitions):
        """Adds kinds of custom resources, and waits until it serves them."""
        for definition in definitions:
            self.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        for spec in (definition["spec"] for definition in definitions):
            path = f"/apis/{spec['group']}/v1/{spec['names']['plural']}"
            eventually(lambda path=path: self.call("GET", path), 30)

    def helm(self, *words):
        """It sees none of the user's own settings, so it can reach no other cluster."""
        own = {"KUBECONFIG": self._folder / "kubeconfig", "HOME": self._folder}
        return run(tool("helm"), *words, env=own, timeout=120)

    def _start(self, name, **flags):
        words = (f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items())
        process = Process([tool(name), *words], self._folder / f"{name}.log")
        self.callback(process.kill)
        return process

    def _is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success
