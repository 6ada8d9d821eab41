"""The README's example does what it says, and every link in the manual leads somewhere."""

import re
from pathlib import Path

from tests.support.mounted import run_argv
from tests.support.needs import need_tool

CHECKOUT = Path(__file__).parents[2]


def test_the_example_runs(sandbox):
    policy, script = re.search(
        r"```yaml\n(.*?)```\s*```sh\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL
    ).groups()
    (sandbox.folder / "site.yaml").write_text(policy)
    (sandbox.folder / "site.yaml").chmod(0o644)
    output = sandbox.sh(script, cwd=sandbox.folder, user=True)
    assert output.split()[-2:] == script.rpartition("#")[2].split()


def test_ibv_devices_prints_what_the_first_screen_shows(sandbox, h100):
    need_tool("ibv_devices")
    shown = re.search(r"```\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)[1]
    rows = [re.findall(r"(mlx5_\d+) +(\w+)", line) for line in shown.splitlines() if "mlx5" in line]

    def adapters(view):
        output = sandbox.run([*run_argv(sandbox, view, host=h100), "ibv_devices"]).stdout
        return set(re.findall(r"(mlx5_\d+)\s+(\w+)", output))

    whole = adapters("gpus: all, rdma: all")
    assert {row[0] for row in rows} < whole and f"and {len(whole) - len(rows)} more" in shown
    assert {row[1] for row in rows if row[1:]} == adapters("gpus: [0, 1], rdma: nearest")


def test_links_lead_to_files_and_headings():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md"), *CHECKOUT.glob("examples/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
