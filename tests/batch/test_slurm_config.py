"""What the daemon reads in a site's Slurm configuration. pyxis has no package, so no Slurm runs here."""

import pytest

from vsysfs.frontends.slurm_controller import shares_containers_between_jobs


@pytest.mark.parametrize(
    ("setting", "stack"), [("", "plugstack.conf"), ("PlugStackConfig=own.conf", "own.conf")]
)
@pytest.mark.parametrize(("scope", "is_shared"), [("job", False), ("global", True)])
def test_pyxis_scope_is_found_wherever_slurm_finds_it(tmp_path, setting, stack, scope, is_shared):
    (tmp_path / "slurm.conf").write_text(f"ClusterName=site\n{setting}\n")
    (tmp_path / stack).write_text("include pyxis.conf\n")
    (tmp_path / "pyxis.conf").write_text(f"required spank_pyxis.so container_scope={scope}\n")
    assert shares_containers_between_jobs(str(tmp_path / "slurm.conf")) == is_shared
