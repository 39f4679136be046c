"""What needs a kernel with fentry and every controller: file_burst, and sustained_cpu under a limit."""

from tests.lab.world import sh


def test_each_new_file_counts_once_in_nested_cgroups_and_under_an_overlay(daemon, session, box, tmp_path):
    layers = "lowerdir=lower,upperdir=upper,workdir=work"
    sh(f"mkdir lower upper work root && mount -t overlay -o {layers} root root", cwd=tmp_path)
    (nested := box.cgroup / "a/b").mkdir(parents=True)
    daemon.attach(session, box, signals={"file_burst": {"above": 100, "per": "5m", "action": "pause"}})
    sh("touch $(seq 200)", cwd=tmp_path)

    assert box.run(f"echo $$ > {nested}/cgroup.procs; touch $(seq 90); touch $(seq 90)", cwd=tmp_path / "root")[0] == 0
    assert daemon.client.status(session)["state"] == "open"
    box.spawn(f"echo $$ > {nested}/cgroup.procs; mkdir $(seq 100 900)", cwd=tmp_path / "root")

    assert daemon.wait_for_trip(session)["rule"] == "signals.file_burst"
    assert len(list(tmp_path.glob("root/*"))) < 500
    sh(f"umount -l {tmp_path}/root")


def test_sustained_cpu_goes_by_what_the_sandbox_is_allowed(daemon, session, box):
    signals = {"sustained_cpu": {"for": "3s", "action": "pause"}}
    daemon.attach(session, box, limits={"cpu": "200m"}, signals=signals)
    box.spawn("while :; do :; done")
    assert daemon.wait_for_trip(session)["rule"] == "signals.sustained_cpu"
