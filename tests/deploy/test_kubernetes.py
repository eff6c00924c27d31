"""The chart, installed and upgraded on a real API server."""

import json
import secrets

import pytest

from harness.processes import eventually
from tests.deploy.test_helm import TOKEN
from tests.support.api_server import ApiServer
from tests.support.tools import ROOT

pytestmark = pytest.mark.slow

CHART = ROOT / "deploy/helm/kvrelay"
SETS = "leaderworkerset.x-k8s.io"
AUTOSCALING = "--set=pools.decode.autoscaling.enabled=true"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ApiServer() as server:
        server.start(tmp_path_factory.mktemp("kubernetes"))
        # A stand-in for LeaderWorkerSet's definition. It scales, and checks no field.
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True}
        version["schema"] = {"openAPIV3Schema": anything}
        paths = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
        version["subresources"] = {"scale": paths}
        names = {"plural": "leaderworkersets", "kind": "LeaderWorkerSet"}
        spec = {"group": SETS, "scope": "Namespaced", "names": names, "versions": [version]}
        definition = {"metadata": {"name": f"leaderworkersets.{SETS}"}, "spec": spec}
        server.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        eventually(lambda: server.call("GET", f"/apis/{SETS}/v1"), 30)
        yield server


class Release:
    """In a namespace of its own, at the restricted pod security level."""

    def __init__(self, server):
        self._server, self._space = server, f"n{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": self._space, "labels": labels}
        server.call("POST", "/api/v1/namespaces", {"metadata": metadata})

    def helm(self, *words):
        return self._server.helm(*words, f"--namespace={self._space}")

    def apply(self, *flags):
        return self.helm("upgrade", "--install", "r", CHART, *TOKEN, *flags)

    def spec(self, name, nodes=1):
        return self._server.call("GET", self._path(name, nodes))["spec"]

    def scale(self, name, replicas, nodes=1):
        """As an autoscaler does."""
        path = f"{self._path(name, nodes)}/scale?fieldManager=autoscaler"
        self._server.call("PATCH", path, {"spec": {"replicas": replicas}})

    def admit(self, template):
        pod = {"metadata": template["metadata"] | {"name": "pod"}, "spec": template["spec"]}
        path = f"/api/v1/namespaces/{self._space}/pods?dryRun=All&fieldValidation=Strict"
        return self._server.call("POST", path, pod)["spec"]

    def _path(self, name, nodes):
        group, kind = (SETS, "leaderworkersets") if nodes > 1 else ("apps", "deployments")
        return f"/apis/{group}/v1/namespaces/{self._space}/{kind}/r-{name}"


@pytest.fixture
def release(server):
    return Release(server)


def test_every_default_pod_is_admitted_as_restricted(release):
    release.apply("--set=secrets.clusterTls=tls,pools.decode.nodes=2")
    group = release.spec("decode", 2)["leaderWorkerTemplate"]
    templates = [release.spec(n)["template"] for n in ("redis", "registry", "gateway", "prefill")]
    for template in *templates, group["leaderTemplate"], group["workerTemplate"]:
        assert release.admit(template)["securityContext"]["runAsNonRoot"]


def test_pod_values_reach_the_stored_pods(release):
    near = {"topologyKey": "rack", "labelSelector": {"matchLabels": {"team": "a"}}}
    spread = near | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    plain = {
        "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [near]}},
        "topologySpreadConstraints": [spread],
        "nodeSelector": {"rack": "1"},
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "priorityClassName": "high",
        "runtimeClassName": "nvidia",
        "serviceAccountName": "models",
        "hostIPC": True,
        "resourceClaims": [{"name": "nic", "resourceClaimTemplateName": "rdma"}],
    }
    values = plain | {
        "podAnnotations": {"k8s.v1.cni.cncf.io/networks": "rdma"},
        "podLabels": {"team": "a"},
        "podSecurityContext": {"runAsUser": 0},
        "securityContext": {"privileged": True},
    }
    release.apply(
        *(f"--set-json={n}={json.dumps(values)}" for n in ("worker", "gateway", "registry"))
    )
    for name in "decode", "gateway", "registry":
        metadata, pod = (release.spec(name)["template"][key] for key in ("metadata", "spec"))
        (container,) = pod["containers"]
        assert {key: pod.get(key) for key in plain} == plain
        assert metadata["annotations"].items() > values["podAnnotations"].items()
        assert metadata["labels"]["team"] == "a"
        assert container["resources"]["claims"] == [{"name": "nic"}]
        assert container["securityContext"]["privileged"]
        assert pod["securityContext"].items() > {"runAsUser": 0, "runAsNonRoot": False}.items()
        assert "/dev/shm" not in [mount["mountPath"] for mount in container.get("volumeMounts", [])]


@pytest.mark.parametrize(("server_side", "nodes"), [("true", 1), ("false", 1), ("true", 2)])
def test_autoscaling_keeps_the_replicas_that_run(server, release, server_side, nodes):
    """Helm 3 patches as Helm 4 does without a server-side apply."""
    flags = f"--server-side={server_side}", f"--set=pools.decode.nodes={nodes}"
    release.apply(*flags, "--set=pools.decode.replicas=5")
    for tag in "a", "b":
        release.apply(*flags, AUTOSCALING, f"--set=image.tag={tag}")
        assert release.spec("decode", nodes)["replicas"] == 5
    release.scale("decode", 7, nodes)
    for tag in "c", "d":
        release.apply(*flags, AUTOSCALING, f"--set=image.tag={tag}")
        assert release.spec("decode", nodes)["replicas"] == 7
    if server_side == "true":
        release.scale("decode", 6, nodes)
        release.helm("rollback", "r")
        assert release.spec("decode", nodes)["replicas"] == 6
        flags += ("--force-conflicts",)
    release.apply(*flags, "--set=pools.decode.replicas=2")
    assert release.spec("decode", nodes)["replicas"] == 2
