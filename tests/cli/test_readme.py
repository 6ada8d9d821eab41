"""The README's example does what it says, and every link in the manual leads somewhere."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def test_the_example_runs(sandbox):
    policy, script = re.search(
        r"```yaml\n(.*?)```\s*```sh\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL
    ).groups()
    (sandbox.folder / "site.yaml").write_text(policy)
    (sandbox.folder / "site.yaml").chmod(0o644)
    output = sandbox.sh(script, cwd=sandbox.folder, user=True)
    assert output.split()[-2:] == script.rpartition("#")[2].split()


def test_links_lead_to_files_and_headings():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
