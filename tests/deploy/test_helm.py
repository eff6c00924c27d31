"""The chart, through the real helm."""

import base64
import re

import click
import pytest
import yaml

from kvrelay.cli.main import cli
from tests.support.tools import ROOT, run, tool

pytestmark = pytest.mark.slow

CHART = ROOT / "deploy/helm/kvrelay"
TOKEN = "--set", "secrets.clusterToken=hunter2-hunter2-hunter2,secrets.apiKey=hunter2"
SCALING = "metrics.scrape=podMonitor,worker.autoscaling.enabled=true"
OWN_CACHE = (
    "pools.decode.volumes[0].name=own,pools.decode.volumeMounts[0].name=own,"
    "pools.decode.volumeMounts[0].mountPath=/home/kvrelay/.cache"
)


def render(*flags):
    text = run(tool("helm"), "template", "r", CHART, *flags)
    return {(d["kind"], d["metadata"]["name"]): d for d in yaml.safe_load_all(text) if d}


def render_file(folder, text, *flags):
    """Helm reads a file's numbers as floats, and those of --set as integers."""
    (folder / "values.yaml").write_text(text)
    return render(*TOKEN, "--values", folder / "values.yaml", *flags)


def pod(objects, name):
    return objects["Deployment", f"r-{name}"]["spec"]["template"]["spec"]


def variables_of(objects, name):
    (container,) = pod(objects, name)["containers"]
    return {v["name"]: v.get("value", v.get("valueFrom")) for v in container["env"]}


def command_line(words):
    """The values that a command takes from these words and from the environment."""
    name, *arguments = words
    return cli.get_command(click.Context(cli), name).make_context(name, arguments).params


@pytest.mark.parametrize("values", ["values", "values-gpu", "values-ascend"])
def test_chart_lints_and_its_commands_take_their_arguments_and_variables(values, monkeypatch):
    flags = [*TOKEN, "--values", CHART / f"{values}.yaml", "--set", "secrets.clusterTls=tls"]
    run(tool("helm"), "lint", "--strict", CHART, *flags)
    objects, context = render(*flags), click.Context(cli)
    commands = {name: cli.get_command(context, name) for name in ("registry", "gateway", "worker")}
    known = {p.envvar for command in commands.values() for p in command.params}
    known |= {"HF_TOKEN", "REDIS_PASSWORD"}
    for name in "registry", "gateway", "prefill", "decode":
        spec = pod(objects, name)
        (container,) = spec["containers"]
        assert {variable["name"] for variable in container["env"]} <= known
        for variable in container["env"]:
            if "value" in variable:
                monkeypatch.setenv(variable["name"], variable["value"])
        given = commands[container["name"]].make_context(name, container.get("args", [])).params
        finish_s = 1800 if container["name"] == "worker" else 0
        assert spec["terminationGracePeriodSeconds"] > given.get("drain_seconds", 0) + finish_s + 10
        assert spec["enableServiceLinks"] is False
        assert {m["name"] for m in container["volumeMounts"]} == {
            v["name"] for v in spec["volumes"]
        }
        assert "livenessProbe" in container and ("PodDisruptionBudget", f"r-{name}") in objects
        assert given["cluster_mtls"] and "hunter2" not in str(spec)
    limits = pod(objects, "decode")["containers"][0]["resources"].get("limits", {})
    assert bool(limits) == (values != "values")


def test_pools_follow_the_workers_wanted_unless_they_name_a_metric(tmp_path):
    values = """
    gateway: {autoscaling: {enabled: true}}
    pools:
      prefill: {vllmFlags: [-dp, 2, --data_parallel_size=4]}
      decode: {nodes: 2, dataParallelPerNode: 8}
      small: {role: decode, model: m}
      fraction: {role: decode, autoscaling: {metric: usage, target: 0.8}}
      milli: {role: decode, autoscaling: {metric: usage, target: 800m}}
      fixed: {role: decode, replicas: 5, autoscaling: {enabled: false}}
    """
    objects, followed = render_file(tmp_path, values, "--set", SCALING), {}
    for (kind, name), scaler in objects.items():
        if kind == "HorizontalPodAutoscaler":
            (metric,) = scaler["spec"]["metrics"]
            source = metric[metric["type"].lower()]
            target = source["target"].get("averageValue") or source["target"]["averageUtilization"]
            followed[name] = source.get("metric", source)["name"], target
    assert followed == {
        "r-gateway": ("cpu", 60),
        "r-prefill": ("kvrelay_workers_wanted", "4"),
        "r-decode": ("kvrelay_workers_wanted", "16"),
        "r-small": ("kvrelay_workers_wanted", "1"),
        "r-fraction": ("usage", "0.8"),
        "r-milli": ("usage", "800m"),
    }
    deployments = (objects["Deployment", f"r-{name}"] for name in ("gateway", "prefill", "fixed"))
    assert [deployment["spec"].get("replicas") for deployment in deployments] == [None, None, 5]


def test_values_stay_as_they_were_typed(tmp_path, monkeypatch):
    values = r"""
    secrets: {hfToken: 'a"b\c'}
    worker:
      drainSeconds: 0
      env:
        QUOTED: '"a" \n ''b'', {c: <d>}'
        LINES: "a\nb"
        BIG: 2000000
        HALF: 0.5
        SHARED: {valueFrom: {secretKeyRef: {name: a, key: b}}}
    pools:
      prefill: {env: {KVRELAY_VLLM_FLAGS: '--served-model-name "my chat"'}}
      decode:
        vllmFlags: [--max-model-len, 2000000, --a, 0.85, --b, '{"a": "<1>"}', --c, {a: 1}]
        env:
          SHARED: {valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          HF_TOKEN: own
    """
    objects = render_file(tmp_path, values)
    assert variables_of(objects, "decode").items() > {
        ("QUOTED", r""""a" \n 'b', {c: <d>}"""),
        ("LINES", "a\nb"),
        ("BIG", "2000000"),
        ("HALF", "0.5"),
        ("HF_TOKEN", "own"),
        ("KVRELAY_DRAIN_SECONDS", "0"),
    }
    assert variables_of(objects, "decode")["SHARED"] == {"fieldRef": {"fieldPath": "spec.nodeName"}}
    assert base64.b64decode(objects["Secret", "r"]["data"]["HF_TOKEN"]) == rb'a"b\c'
    flags = ["--max-model-len", "2000000", "--a", "0.85", "--b", '{"a": "<1>"}', "--c", '{"a":1}']
    for name, expected in ("decode", flags), ("prefill", ["--served-model-name", "my chat"]):
        typed = variables_of(objects, name).get("KVRELAY_VLLM_FLAGS", "")
        monkeypatch.setenv("KVRELAY_VLLM_FLAGS", typed)
        arguments = pod(objects, name)["containers"][0]["args"]
        assert command_line(["worker", *arguments])["vllm_flags"] == expected


def test_pools_flags_follow_the_shared_ones():
    objects = render(*TOKEN, "--set", "worker.vllmFlags={--a,1},pools.decode.vllmFlags={--b}")
    flags = [pod(objects, name)["containers"][0]["args"][4:] for name in ("prefill", "decode")]
    assert flags == [["--a", "1"], ["--a", "1", "--b"]]


def test_each_image_has_its_own_tag(tmp_path):
    values = """
    image: {prefix: p, tag: 20270104, pullPolicy: Always}
    gateway: {image: {tag: "1.10"}}
    pools: {decode: {image: {repository: mine, pullPolicy: Never}}}
    """
    objects = render_file(tmp_path, values)
    containers = (pod(objects, n)["containers"][0] for n in ("gateway", "prefill", "decode"))
    assert [(container["image"], container["imagePullPolicy"]) for container in containers] == [
        ("p-gateway:1.10", "Always"),
        ("p-worker:20270104", "Always"),
        ("mine:20270104", "Never"),
    ]


@pytest.mark.parametrize(
    "values", ["image: {tag: 1.10}", "worker: {vllmFlags: [--seed, 9007199254740993]}"]
)
def test_number_that_helm_has_changed_is_refused(tmp_path, values):
    with pytest.raises(AssertionError, match="put it in quotes"):
        render_file(tmp_path, values)


def test_change_restarts_only_the_pods_that_it_concerns():
    def templates(*flags):
        objects = render(*TOKEN, *flags).items()
        return {name[2:]: o["spec"]["template"] for (k, name), o in objects if k == "Deployment"}

    before = templates()
    for change, concerned in {
        "secrets.apiKey=new": {"gateway"},
        "secrets.hfToken=new": {"prefill", "decode"},
        "secrets.clusterToken=new-new-new-new-new": set(before),
        "redis.enabled=false,secrets.redisUrl=redis://new": {"registry"},
        "pools.decode.startupSeconds=9000,ingress.enabled=true,gateway.replicas=3": {"decode"},
    }.items():
        after = templates("--set", change)
        assert {name for name in after if after[name] != before[name]} == concerned, change


def test_only_a_workers_readiness_fails_during_a_drain_and_no_probe_asks_about_redis():
    objects = render(*TOKEN)
    is_live = {
        (name, key): command_line(value["exec"]["command"][1:])["live"]
        for name in ("registry", "decode")
        for key, value in pod(objects, name)["containers"][0].items()
        if key.endswith("Probe")
    }
    assert len(is_live) == 5
    assert [probe for probe in is_live if not is_live[probe]] == [("decode", "readinessProbe")]


def test_annotations_leave_out_the_workers_unless_a_pool_scales_on_their_metrics():
    def scraped(values):
        objects = render(*TOKEN, "--set", values).items()
        return {name for (_, name), o in objects if "prometheus.io/scrape" in str(o)}

    own = "pools.decode.autoscaling"
    values = f"{own}.enabled=true,{own}.metric=m,{own}.target=1"
    assert scraped(values) == {"r-gateway", "r-registry", "r-decode"}
    assert scraped("metrics.scrape=podMonitor") == set()


def test_each_front_end_of_a_data_parallel_pod_is_scraped():
    flags = "worker.vllmFlags={-dp,3},pools.prefill.vllmFlags={--api-server-count=1}"
    objects = render(
        *TOKEN, "--set", f"{flags},metrics.scrape=podMonitor,networkPolicy.enabled=true"
    )
    ports = {
        name: {p["name"]: p["containerPort"] for p in pod(objects, name)["containers"][0]["ports"]}
        for name in ("prefill", "decode")
    }
    assert [list(one.values())[1:] for one in ports.values()] == [[9100], [9100, 9101, 9102]]
    _, *endpoints = objects["PodMonitor", "r-fleet"]["spec"]["podMetricsEndpoints"]
    assert [endpoint["port"] for endpoint in endpoints] == list(ports["decode"])[1:]
    (allowed,) = objects["NetworkPolicy", "r-fleet"]["spec"]["ingress"][1]["ports"]
    assert allowed == {"port": 9100, "endPort": 9102}


def test_defaults_spread_over_nodes_and_redis_leaves_a_lost_one_soon():
    objects = render(*TOKEN)
    for name in "registry", "gateway", "decode":
        spec = objects["Deployment", f"r-{name}"]["spec"]
        (spread,) = pod(objects, name)["topologySpreadConstraints"]
        assert spec["replicas"] == 2 and spread["labelSelector"] == spec["selector"]
    assert [t["tolerationSeconds"] for t in pod(objects, "redis")["tolerations"]] == [10, 10]


def test_chart_wants_a_token_or_a_secret():
    with pytest.raises(AssertionError, match=r"set secrets\.clusterToken"):
        render()
    objects = render("--set", "secrets.existing=mine,redis.enabled=false")
    assert not any(kind == "Secret" or name == "r-redis" for kind, name in objects)


def test_existing_secret_works_with_the_charts_redis():
    objects = render("--set", "secrets.existing=mine")
    registry = variables_of(objects, "registry")
    for variables in registry, variables_of(objects, "redis"):
        source = variables["REDIS_PASSWORD"]["secretKeyRef"]
        assert (source["name"], source["key"]) == ("mine", "REDIS_PASSWORD")
    assert registry["KVRELAY_REDIS_URL"] == "redis://:$(REDIS_PASSWORD)@r-redis:6379/0"
    # Kubernetes puts in only a variable that comes earlier.
    assert list(registry).index("REDIS_PASSWORD") < list(registry).index("KVRELAY_REDIS_URL")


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
    scaled = render(*TOKEN, "--set", SCALING)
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
    # A gateway is ready only once a decode worker is.
    assert objects["Deployment", "r-gateway"]["spec"]["progressDeadlineSeconds"] > 7201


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
        ("secrets.existing=mine", "no effect beside secrets.existing"),
        ("secrets.redisUrl=redis://mine", "set redis.enabled=false"),
        ("worker.env.A.secretKeyRef.name=mine", "valueFrom"),
        ("worker.env.KVRELAY_VLLM_FLAGS=--a,pools.decode.vllmFlags={--b}", "move its flags"),
        ("worker.finishSeconds=null", "use --reset-then-reuse-values"),
        ("httpRoute.enabled=true", "set httpRoute.parentRefs"),
        ("worker.autoscaling.enabled=true", "metrics.scrape=podMonitor"),
        (f"{SCALING},worker.autoscaling.target=64", "both a metric and a target"),
        (
            f"{SCALING},worker.autoscaling.metric=vllm:a,worker.autoscaling.target=1",
            "vllm_worker:a",
        ),
        (f"{SCALING},worker.vllmFlags={{--config,a.yaml}}", "set autoscaling.model"),
        (f"{SCALING},pools.canary.role=decode", "canary and decode would each start all"),
        ("worker.nodes=2,worker.vllmFlags={--node_rank=1}", "the chart sets --node_rank"),
        ("worker.nodes=2,worker.dataParallelPerNode=1,worker.vllmFlags={-dp,2}", "sets -dp"),
    ],
)
def test_value_that_could_not_work_is_refused(values, reason):
    with pytest.raises(AssertionError, match=f"(?s)Error: .*{re.escape(reason)}"):
        render(*TOKEN, "--set", values)


def vllm_flags_of(template, index, folder, **variables):
    """What `kvrelay worker` gets in a pod, once Kubernetes has put in the variables."""
    (container,) = template["spec"]["containers"]
    given = {"LWS_WORKER_INDEX": str(index), "LWS_LEADER_ADDRESS": "leader"} | variables
    words = [
        re.sub(r"\$\$|\$\((\w+)\)", lambda match: given[match[1]] if match[1] else "$", word)
        for word in (*container.get("command", ["kvrelay", "worker"]), *container["args"])
    ]
    script = f'echo "$CUDA_VISIBLE_DEVICES" >{folder}/gpus; printf "%s\\n" "$@"'
    (folder / "kvrelay").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "kvrelay").chmod(0o755)
    words = run(*words, env=given | {"PATH": f"{folder}:/bin"}).splitlines()
    return " ".join(command_line(words)["vllm_flags"])


def test_engine_on_several_nodes_is_a_leader_and_headless_followers(tmp_path):
    values = f"pools.decode.nodes=3,{SCALING},secrets.clusterTls=tls"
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


def test_nvlink_worker_keeps_to_its_own_gpus_or_does_not_start(tmp_path):
    objects = render(*TOKEN, "--set", "pools.decode.nvlink=true,worker.vllmFlags={--a}")
    spec = pod(objects, "decode")
    assert spec["hostPID"] and spec["hostIPC"] and "hostPID" not in pod(objects, "prefill")
    assert spec["containers"][0]["securityContext"]["privileged"]
    assert vllm_flags_of({"spec": spec}, 0, tmp_path, NVIDIA_VISIBLE_DEVICES="GPU-a,GPU-b") == "--a"
    assert (tmp_path / "gpus").read_text() == "GPU-a,GPU-b\n"
    with pytest.raises(AssertionError, match="nvlink needs a device plugin"):
        vllm_flags_of({"spec": spec}, 0, tmp_path, NVIDIA_VISIBLE_DEVICES="all")
