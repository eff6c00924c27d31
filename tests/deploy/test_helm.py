"""The chart, through the real helm."""

import re

import click
import pytest
import yaml

from kvrelay.cli.main import cli
from tests.support.tools import ROOT, run, tool

pytestmark = pytest.mark.slow

CHART = ROOT / "deploy/helm/kvrelay"
TOKEN = "--set", "secrets.clusterToken=hunter2-hunter2-hunter2,secrets.apiKey=hunter2"
OWN_CACHE = (
    "pools.decode.volumes[0].name=own,pools.decode.volumeMounts[0].name=own,"
    "pools.decode.volumeMounts[0].mountPath=/home/kvrelay/.cache"
)


def render(*flags):
    text = run(tool("helm"), "template", "r", CHART, *flags)
    return {(d["kind"], d["metadata"]["name"]): d for d in yaml.safe_load_all(text) if d}


def pod(objects, name):
    return objects["Deployment", f"r-{name}"]["spec"]["template"]["spec"]


@pytest.mark.parametrize("values", ["values", "values-gpu", "values-ascend"])
def test_chart_lints_and_its_commands_take_their_arguments_and_variables(values, monkeypatch):
    flags = [*TOKEN, "--values", CHART / f"{values}.yaml", "--set", "secrets.clusterTls=tls"]
    run(tool("helm"), "lint", "--strict", CHART, *flags)
    objects, context = render(*flags), click.Context(cli)
    commands = {name: cli.get_command(context, name) for name in ("registry", "gateway", "worker")}
    known = {p.envvar for command in commands.values() for p in command.params} | {"HF_TOKEN"}
    for name in "registry", "gateway", "prefill", "decode":
        spec = pod(objects, name)
        (container,) = spec["containers"]
        assert {variable["name"] for variable in container["env"]} <= known
        for variable in container["env"]:
            if "value" in variable:
                monkeypatch.setenv(variable["name"], variable["value"])
        given = commands[container["name"]].make_context(name, container.get("args", [])).params
        assert spec["terminationGracePeriodSeconds"] > given.get("drain_seconds", 0) + 10
        assert {m["name"] for m in container["volumeMounts"]} == {
            v["name"] for v in spec["volumes"]
        }
        assert "livenessProbe" in container and ("PodDisruptionBudget", f"r-{name}") in objects
        assert given["cluster_mtls"] and "hunter2" not in str(spec)
    limits = pod(objects, "decode")["containers"][0]["resources"].get("limits", {})
    assert bool(limits) == (values != "values")


def test_pools_scale_apart_and_on_their_own_metric():
    objects = render(
        *TOKEN,
        *("--set", "pools.prefill.autoscaling.enabled=true,pools.decode.replicas=5"),
        *("--set-json", 'worker.vllmFlags=["--max-model-len", 2000000, "--x", "{\\"a\\": 1}"]'),
        *("--set", "pools.other.role=decode,pools.other.model=m"),
    )
    (metric,) = objects["HorizontalPodAutoscaler", "r-prefill"]["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] == "kvrelay_queued_tokens"
    replicas = [
        objects["Deployment", f"r-{n}"]["spec"].get("replicas") for n in ("prefill", "decode")
    ]
    assert replicas == [None, 5]
    arguments = pod(objects, "other")["containers"][0]["args"]
    assert arguments == [
        "m",
        "--role",
        "decode",
        "--",
        "--max-model-len",
        "2000000",
        "--x",
        '{"a": 1}',
    ]
    assert {("NetworkPolicy", "r-fleet"), ("NetworkPolicy", "r-gateway")} <= set(objects)


def test_chart_wants_a_token_or_a_secret():
    with pytest.raises(AssertionError, match=r"set secrets\.clusterToken"):
        render()
    objects = render("--set", "secrets.existing=mine,redis.enabled=false")
    assert not any(kind == "Secret" or name == "r-redis" for kind, name in objects)


def test_gateways_need_a_key_unless_they_are_called_insecure():
    def variables(*flags):
        (container,) = pod(render(*flags), "gateway")["containers"]
        found = {variable["name"]: variable for variable in container["env"]}
        is_optional = found["KVRELAY_API_KEY"]["valueFrom"]["secretKeyRef"]["optional"]
        return is_optional, "KVRELAY_INSECURE" in found

    existing = "--set", "secrets.existing=mine,redis.enabled=false"
    assert variables(*TOKEN) == variables(*existing) == (False, False)
    assert variables(*TOKEN, "--set", "secrets.apiKey=,gateway.insecure=true") == (True, True)


def test_eviction_never_takes_the_only_decode_worker_by_default():
    def replicas(*flags):
        objects = render(*TOKEN, *flags)
        return [objects["Deployment", f"r-{n}"]["spec"]["replicas"] for n in ("prefill", "decode")]

    assert (replicas(), replicas("--set", "worker.replicas=0")) == ([1, 2], [0, 0])
    scaled = render(*TOKEN, "--set", "worker.autoscaling.enabled=true")
    assert scaled["HorizontalPodAutoscaler", "r-decode"]["spec"]["minReplicas"] == 2


def test_redis_gets_its_password_on_no_command_line(tmp_path):
    (container,) = pod(render(*TOKEN), "redis")["containers"]
    (tmp_path / "redis-server").write_text('#!/bin/sh\necho "$@"; cat\n')
    (tmp_path / "redis-server").chmod(0o755)
    given = run(*container["args"], env={"PATH": f"{tmp_path}:/bin", "REDIS_PASSWORD": "hunter2"})
    assert given.splitlines() == ["-", 'save ""', "requirepass hunter2"]


def test_rollout_waits_for_as_long_as_a_worker_may_take_to_start():
    objects = render(*TOKEN, "--set", "pools.decode.startupSeconds=7201")
    for name, allowed_s in ("prefill", 1800), ("decode", 7201):
        (container,) = pod(objects, name)["containers"]
        probe, spec = container["startupProbe"], objects["Deployment", f"r-{name}"]["spec"]
        probed_s = probe["periodSeconds"] * probe["failureThreshold"]
        assert allowed_s <= probed_s < spec["progressDeadlineSeconds"]
        assert container["readinessProbe"]["exec"]["command"] == ["kvrelay", "probe", "worker"]


def test_each_worker_has_one_model_cache():
    def cache(objects, name):
        (container,), volumes = pod(objects, name)["containers"], pod(objects, name)["volumes"]
        (mount,) = (m for m in container["volumeMounts"] if m["mountPath"].endswith("/.cache"))
        (volume,) = (volume for volume in volumes if volume["name"] == mount["name"])
        return volume.keys() - {"name"}

    objects = render(*TOKEN, "--set", f"{OWN_CACHE},pools.decode.volumes[0].nfs.path=/m")
    assert (cache(objects, "prefill"), cache(objects, "decode")) == ({"emptyDir"}, {"nfs"})
    claim = "worker.modelCache.persistentVolumeClaim.claimName=m"
    objects = render(*TOKEN, "--set", f"{claim},pools.decode.modelCache.hostPath.path=/m")
    assert cache(objects, "prefill") == {"persistentVolumeClaim"}
    assert cache(objects, "decode") == {"hostPath"}


def test_only_a_pool_that_locks_memory_runs_as_root():
    objects = render(*TOKEN, "--set", "worker.lockMemory=true,pools.prefill.lockMemory=false")
    root = {"runAsUser": 0, "runAsGroup": 10001, "runAsNonRoot": False}
    assert pod(objects, "decode")["securityContext"].items() > root.items()
    capabilities = pod(objects, "decode")["containers"][0]["securityContext"]["capabilities"]
    assert capabilities == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert pod(objects, "prefill")["securityContext"]["runAsNonRoot"]


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ("workers.replicas=2", "workers"),
        ("secrets.clusterToken=hunter2", "too short"),
        ("secrets.apiKey=", "set secrets.apiKey, or gateway.insecure"),
        ("worker.annotations.a=b", "annotations"),
        ("pools.decode.autoscaling.max=3", "max"),
        ("gateway.lockMemory=true", "lockMemory"),
        ("redis.replicas=2", "replicas"),
        ("pools.decode.role=both", "role"),
        ("pools.gateway.role=decode", "gateway"),
        (r"worker.podLabels.app\.kubernetes\.io/name=x", "app.kubernetes.io/name"),
        ("worker.lockMemory=true,worker.securityContext.runAsUser=5", "needs user 0"),
        ("worker.lockMemory=true,worker.podSecurityContext.runAsNonRoot=true", "needs user 0"),
        (f"{OWN_CACHE},worker.modelCache.hostPath.path=/m", "keep one"),
        ("worker.dataParallelPerNode=2", "needs nodes above 1"),
        ("worker.nodes=2,worker.vllmFlags={--node_rank=1}", "the chart sets --node_rank"),
        ("worker.nodes=2,worker.dataParallelPerNode=1,worker.vllmFlags={-dp,2}", "sets -dp"),
    ],
)
def test_value_that_could_not_work_is_refused(values, reason):
    with pytest.raises(AssertionError, match=f"(?s)Error: .*{re.escape(reason)}"):
        render(*TOKEN, "--set", values)


def vllm_flags_of(template, index, folder):
    """What `kvrelay worker` gets in a group's pod, once Kubernetes has put in the variables."""
    (container,) = template["spec"]["containers"]
    given = {"LWS_WORKER_INDEX": str(index), "LWS_LEADER_ADDRESS": "leader"}
    words = [
        re.sub(r"\$\$|\$\((\w+)\)", lambda match: given[match[1]] if match[1] else "$", word)
        for word in (*container.get("command", ["kvrelay", "worker"]), *container["args"])
    ]
    (folder / "kvrelay").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (folder / "kvrelay").chmod(0o755)
    name, *arguments = run(*words, env=given | {"PATH": f"{folder}:/bin"}).splitlines()
    command = cli.get_command(click.Context(cli), name)
    return " ".join(command.make_context(name, arguments).params["vllm_flags"])


def test_engine_on_several_nodes_is_a_leader_and_headless_followers(tmp_path):
    values = "pools.decode.nodes=3,pools.decode.autoscaling.enabled=true,secrets.clusterTls=tls"
    objects = render(*TOKEN, "--set", f"{values},worker.vllmFlags={{-tp,6}}")
    group = objects["LeaderWorkerSet", "r-decode"]["spec"]["leaderWorkerTemplate"]
    assert group["size"] == 3 and ("Deployment", "r-decode") not in objects
    target = objects["HorizontalPodAutoscaler", "r-decode"]["spec"]["scaleTargetRef"]
    assert (target["kind"], target["name"]) == ("LeaderWorkerSet", "r-decode")
    leader, follower = group["leaderTemplate"], group["workerTemplate"]
    flags = "-tp 6 --nnodes 3 --node-rank {} --master-addr leader"
    assert vllm_flags_of(leader, 0, tmp_path) == flags.format(0)
    assert vllm_flags_of(follower, 2, tmp_path) == flags.format(2) + " --headless"
    (first,), (other,) = leader["spec"]["containers"], follower["spec"]["containers"]
    assert first.keys() - other.keys() == {
        "ports",
        "startupProbe",
        "readinessProbe",
        "livenessProbe",
    }
    assert {key for key in other if other[key] != first[key]} == {"args"}
    own = {v["name"] for v in other["env"] if "status.podIP" in str(v)}
    assert own == {"KVRELAY_ADVERTISE_HOST", "VLLM_HOST_IP"}
    assert "prometheus.io/scrape" not in follower["metadata"]["annotations"]
    assert follower["metadata"]["labels"] == leader["metadata"]["labels"]


def test_data_parallel_nodes_are_each_a_whole_worker(tmp_path):
    values = "pools.decode.nodes=3,pools.decode.dataParallelPerNode=4"
    objects = render(*TOKEN, "--set", f"{values},worker.vllmFlags={{--x,a  *}}")
    group = objects["LeaderWorkerSet", "r-decode"]["spec"]["leaderWorkerTemplate"]
    assert "leaderTemplate" not in group
    assert "readinessProbe" in group["workerTemplate"]["spec"]["containers"][0]
    assert vllm_flags_of(group["workerTemplate"], 2, tmp_path) == (
        "--x a  * --data-parallel-size 12 --data-parallel-size-local 4 --data-parallel-address"
        " leader --data-parallel-hybrid-lb --data-parallel-start-rank 8"
    )
