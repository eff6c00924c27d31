"""The chart, through the real helm."""

import click
import pytest
import yaml

from kvrelay.cli.main import cli
from tests.support.tools import ROOT, run, tool

pytestmark = pytest.mark.slow

CHART = ROOT / "deploy/helm/kvrelay"
TOKEN = "--set", "secrets.clusterToken=hunter2"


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
