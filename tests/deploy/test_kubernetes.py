"""The chart, installed and upgraded on a real API server."""

import json
import os
import secrets
from pathlib import Path

import pytest
import yaml

from kvrelay.serving_api.limits import MAX_BODY_BYTES
from tests.deploy.test_helm import TOKEN
from tests.support.api_server import ApiServer
from tests.support.tools import ROOT

pytestmark = pytest.mark.slow

CHART = ROOT / "deploy/helm/kvrelay"
SETS = "leaderworkerset.x-k8s.io"
AUTOSCALING = "--set=pools.decode.autoscaling.enabled=true,metrics.scrape=none"
# A folder with the definitions of HTTPRoute, InferencePool, PodMonitor and LeaderWorkerSet.
DEFINITIONS = os.environ.get("CRD_FOLDER")


def stand_in_for_leader_worker_set():
    """A definition that scales, and checks no field."""
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True}
    version["schema"] = {"openAPIV3Schema": anything}
    paths = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
    version["subresources"] = {"scale": paths}
    names = {"plural": "leaderworkersets", "kind": "LeaderWorkerSet"}
    spec = {"group": SETS, "scope": "Namespaced", "names": names, "versions": [version]}
    return {"metadata": {"name": f"leaderworkersets.{SETS}"}, "spec": spec}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ApiServer() as server:
        server.start(tmp_path_factory.mktemp("kubernetes"))
        if DEFINITIONS:
            files = Path(DEFINITIONS).glob("*.yaml")
            server.define(*(yaml.load(file.read_text(), yaml.CSafeLoader) for file in files))
        else:
            server.define(stand_in_for_leader_worker_set())
        yield server


class Release:
    """In a namespace of its own, at this pod security level."""

    def __init__(self, server, level="restricted"):
        self._server, self._space = server, f"n{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/enforce": level}
        metadata = {"name": self._space, "labels": labels}
        server.call("POST", "/api/v1/namespaces", {"metadata": metadata})

    def helm(self, *words):
        return self._server.helm(*words, f"--namespace={self._space}")

    def apply(self, *flags):
        return self.helm("upgrade", "--install", "r", CHART, *TOKEN, *flags)

    def spec(self, name, nodes=1):
        return self._server.call("GET", self._path(name, nodes))["spec"]

    def stored(self, api, plural, name):
        return self._server.call("GET", f"/{api}/namespaces/{self._space}/{plural}/r-{name}")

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


def json_flags(values):
    return [f"--set-json={name}={json.dumps(value)}" for name, value in values.items()]


def test_every_default_pod_is_admitted_as_restricted(release):
    first = '--set-json=worker.initContainers=[{"name": "first", "image": "i"}]'
    release.apply("--set=secrets.clusterTls=tls,pools.decode.nodes=2", first)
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
        "envFrom": [{"secretRef": {"name": "mine"}}],
        "initContainers": [{"name": "first", "image": "i"}],
        "rollout": {"maxSurge": 0, "maxUnavailable": "50%"},
    }
    release.apply(*json_flags(dict.fromkeys(["worker", "gateway", "registry"], values)))
    for name in "decode", "gateway", "registry":
        metadata, pod = (release.spec(name)["template"][key] for key in ("metadata", "spec"))
        (container,) = pod["containers"]
        assert {key: pod.get(key) for key in plain} == plain
        assert metadata["annotations"].items() > values["podAnnotations"].items()
        assert metadata["labels"]["team"] == "a"
        assert container["envFrom"] == values["envFrom"]
        assert [first["name"] for first in pod["initContainers"]] == ["first"]
        assert release.spec(name)["strategy"]["rollingUpdate"] == values["rollout"]
        assert container["resources"]["claims"] == [{"name": "nic"}]
        assert container["securityContext"]["privileged"]
        assert pod["securityContext"].items() > {"runAsUser": 0, "runAsNonRoot": False}.items()
        assert "/dev/shm" not in [mount["mountPath"] for mount in container.get("volumeMounts", [])]


def test_ingress_service_and_autoscalers_are_stored_as_given(release):
    values = {
        "ingress": {"enabled": True, "className": "c", "hosts": ["a.test"], "tlsSecret": "tls"},
        "gateway": {"serviceAnnotations": {"a": "b"}, "autoscaling": {"enabled": True}},
        "pools": {"prefill": {"autoscaling": {"enabled": True, "metric": "m", "target": 0.8}}},
    }
    release.apply(*json_flags(values), AUTOSCALING)
    ingress = release.stored("apis/networking.k8s.io/v1", "ingresses", "gateway")
    service = release.stored("api/v1", "services", "gateway")
    (rule,) = ingress["spec"]["rules"]
    backend = rule["http"]["paths"][0]["backend"]["service"]
    ports = {port["name"]: port["appProtocol"] for port in service["spec"]["ports"]}
    assert ports == {"http": "http", "grpc": "kubernetes.io/h2c"}
    assert backend == {"name": service["metadata"]["name"], "port": {"name": "http"}}
    assert [rule["host"]] == ingress["spec"]["tls"][0]["hosts"] == ["a.test"]
    nginx = ingress["metadata"]["annotations"]
    assert nginx["nginx.ingress.kubernetes.io/proxy-body-size"] == f"{MAX_BODY_BYTES >> 20}m"
    assert service["metadata"]["annotations"]["a"] == "b"
    scaler = release.stored("apis/autoscaling/v2", "horizontalpodautoscalers", "prefill")["spec"]
    assert scaler["metrics"][0]["pods"]["target"]["averageValue"] == "800m"
    windows = {
        way: rules["stabilizationWindowSeconds"] for way, rules in scaler["behavior"].items()
    }
    assert windows == {"scaleUp": 0, "scaleDown": 300}


@pytest.mark.skipif(not DEFINITIONS, reason="CRD_FOLDER names no folder of definitions")
def test_other_projects_objects_meet_their_real_definitions(release):
    """A server-side apply refuses any field that a definition lacks."""
    picker = {"name": "picker", "port": {"number": 9002}}
    values = {
        "httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}], "hosts": ["a.test"]},
        "metrics": {"scrape": "podMonitor", "labels": {"release": "prometheus"}},
        "inferencePool": {"endpointPickerRef": picker},
        "worker": {"autoscaling": {"enabled": True}, "nodes": 2},
        "pools": {"decode": {"dataParallelPerNode": 2, "nvlink": True, "rdma": "rdma/ib"}},
    }
    for has_pool, kind in ("false", "Service"), ("true", "InferencePool"):
        flags = "--server-side=true", f"--set=inferencePool.enabled={has_pool}"
        release.apply(*json_flags(values), *flags)
        route = release.stored("apis/gateway.networking.k8s.io/v1", "httproutes", "gateway")
        (rule,) = route["spec"]["rules"]
        assert (rule["timeouts"], rule["backendRefs"][0]["kind"]) == ({"request": "0s"}, kind)
    pool = release.stored("apis/inference.networking.k8s.io/v1", "inferencepools", "gateway")
    assert pool["spec"]["selector"] == release.spec("gateway")["selector"]
    assert pool["spec"]["endpointPickerRef"].items() > picker.items()
    monitor = release.stored("apis/monitoring.coreos.com/v1", "podmonitors", "fleet")
    assert monitor["metadata"]["labels"]["release"] == "prometheus"


def test_gpu_pools_get_rdma_where_all_of_their_nodes_have_it(server):
    efa = "vpc.amazonaws.com/efa"
    nodes = [
        ("ib", {"nvidia.com/gpu": 8, "rdma/ib": 1000}),
        ("ib", {"nvidia.com/gpu": 0}),
        ("efa", {"nvidia.com/gpu": 8, efa: 32}),
        ("scarce", {"nvidia.com/gpu": 8, efa: 1}),
        ("mixed", {"nvidia.com/gpu": 8, "rdma/ib": 64}),
        ("mixed", {"nvidia.com/gpu": 8}),
    ]
    for number, (group, offered) in enumerate(nodes):
        metadata = {"name": f"node{number}", "labels": {"group": group}}
        node = {"metadata": metadata, "status": {"allocatable": offered, "capacity": offered}}
        server.call("POST", "/api/v1/nodes", node)
    pools = {group: {"role": "decode", "nodeSelector": {"group": group}} for group, _ in nodes}
    pools["named"] = pools["mixed"] | {"rdma": "rdma/own"}
    pools["plain"] = pools["ib"] | {"securityContext": {"runAsNonRoot": True}}

    def devices(level):
        release, found = Release(server, level), {}
        notes = release.apply(f"--values={CHART}/values-gpu.yaml", *json_flags({"pools": pools}))
        for name in pools:
            (container,) = release.spec(name)["template"]["spec"]["containers"]
            limits = container["resources"]["limits"]
            assert limits.pop("nvidia.com/gpu") == "1"
            locks = container["securityContext"]["capabilities"].get("add") == ["IPC_LOCK"]
            assert locks == bool(limits) == (f"no RDMA device to the pool {name}:" not in notes)
            found |= {name: limits} if limits else {}
        return found

    named = {"named": {"rdma/own": "1"}}
    assert devices("privileged") == named | {"ib": {"rdma/ib": "1"}, "efa": {efa: "4"}}
    assert devices("baseline") == named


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
