"""The reference tables list what the code has, no more and no less."""

import re

import click

from benchmarks import headlines
from kvrelay.cli.main import cli
from kvrelay.fleet.reasons import FailedLoan, Fallback, LocalPrefill, Migration
from kvrelay_worker.ascend.old_connectors import OLD_KEYS
from kvrelay_worker.handoff.configure import SETTING_TYPES
from tests.support.tools import ROOT

QUERIES = "status, drain, role, balance, doctor"
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "tests/README.md"]


def table_rows(page, heading):
    section = (ROOT / "docs" / page).read_text().split(f" {heading}\n")[1].split("\n#")[0]
    rows = [line.split("|")[1:] for line in section.splitlines() if line.startswith("| `")]
    return [(name, row[1].strip()) for row in rows for name in re.findall("`(.+?)`", row[0])]


def test_every_reason_is_explained():
    explained = {name for name, _ in table_rows("operations.md", "Counters")}
    assert explained == {*Fallback, *FailedLoan, *LocalPrefill, *Migration}


def test_every_flag_is_listed_with_its_commands():
    context = click.Context(cli)
    flags = {
        (parameter.opts[0], name)
        for name in cli.list_commands(context)
        for parameter in cli.get_command(context, name).params
        if isinstance(parameter, click.Option)
    }
    inherited = {p.opts[0] for p in cli.get_command(context, "up").get_params(context)} - {"--help"}
    flags |= {(flag, "up") for flag in inherited if flag.startswith("--")}
    rows = table_rows("configuration.md", "Flags")
    rows = [(flag, names.replace("queries", QUERIES)) for flag, names in rows]
    assert {(flag, name) for flag, names in rows for name in names.split(", ")} == flags


def test_every_setting_of_the_connector_is_listed():
    assert {name for name, _ in table_rows("connector.md", "Settings")} == set(SETTING_TYPES)
    old = table_rows("ascend.md", "Moving from vllm-ascend's connectors")
    assert {name for name, _ in old} == OLD_KEYS


def test_every_test_that_is_named_exists():
    files = list((ROOT / "tests").rglob("test_*.py"))
    tests = {
        name for f in files for name in (f.name, *re.findall(r"def (test_\w+)", f.read_text()))
    }
    named = set(re.findall(r"`(test_[\w.]+)`", (ROOT / "tests/README.md").read_text()))
    assert named and named <= tests


def test_every_link_leads_to_a_file():
    links = [(p, t) for p in PAGES for t in re.findall(r"\]\((?!http)([^)#]+)", p.read_text())]
    assert links
    assert [(page, target) for page, target in links if not (page.parent / target).exists()] == []


def test_every_link_to_a_heading_finds_it():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text()):
            text = (page.parent / (target or page.name)).read_text().lower()
            headings = (re.sub(r"[^\w -]", "", h) for h in re.findall("^#+ (.*)", text, re.M))
            assert anchor in [heading.replace(" ", "-") for heading in headings], (page, anchor)


def test_every_number_or_choice_that_is_a_default_is_the_one_listed():
    section = (ROOT / "docs/configuration.md").read_text()
    context = click.Context(cli)
    for name in cli.list_commands(context):
        for flag in cli.get_command(context, name).params:
            if isinstance(flag, click.Option) and type(flag.default) in (int, float, str):
                (row,) = (
                    r.split("|")
                    for r in section.splitlines()
                    if re.match(rf"\|[^|]*`{flag.opts[0]}`", r)
                )
                default = flag.default if isinstance(flag.default, str) else f"{flag.default:g}"
                assert default in re.split("[`; ]", row[3].replace(",", "")), row


def test_every_file_that_the_architecture_names_exists():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    assert paths
    assert [path for path in paths if not list(ROOT.glob(f"services/*/*/{path}"))] == []


def test_every_flag_in_the_guides_commands_is_that_commands():
    context = click.Context(cli)
    guides = "".join(page.read_text() for page in ROOT.glob("docs/start-*.md"))
    commands = re.findall(r"^kvrelay ([\w-]+)(.*?)(?: -- |$)", guides, re.M)
    assert {"up", "worker", "registry", "gateway"} <= {name for name, _ in commands}
    for name, arguments in commands:
        known = {flag for one in cli.get_command(context, name).params for flag in one.opts}
        assert set(re.findall(r"--[\w-]+", arguments)) <= known, name


def test_readmes_figures_are_the_published_ones():
    readme = (ROOT / "README.md").read_text()
    for name, part in headlines.of((ROOT / "docs/performance.md").read_text()).items():
        assert f"<!-- {name} -->\n{part}\n<!-- end -->" in readme
